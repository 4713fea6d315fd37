# A tag such as scatter-v0.1.0 builds that package's sdist and wheels, tests them, and drafts a release with them.
name: Release

on:
  push:
    tags: ["*-v[0-9]*"]

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    outputs:
      package: ${{ steps.tag.outputs.package }}
      compiled: ${{ steps.tag.outputs.compiled }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install build
      - name: Build the sdist that the tag names
        id: tag
        run: |
          package=${GITHUB_REF_NAME%%-v*} version=${GITHUB_REF_NAME#*-v}
          if [ ! -f "packages/$package/pyproject.toml" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but there is no package $package"
            exit 1
          fi
          python -m build --sdist --outdir dist "packages/$package"
          if [ ! -f "dist/geomops_$package-$version.tar.gz" ]; then
            echo "::error::The tag says $version, but the package builds $(ls dist)"
            exit 1
          fi
          echo "package=$package" >> "$GITHUB_OUTPUT"
          if [ -d "packages/$package/csrc" ]; then
            echo "compiled=true" >> "$GITHUB_OUTPUT"
          else
            pip wheel --no-deps --wheel-dir dist dist/*.tar.gz
          fi
      - uses: actions/upload-artifact@v4
        with:
          name: source
          path: dist

  wheels:
    needs: sdist
    if: needs.sdist.outputs.compiled
    runs-on: ubuntu-24.04
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 90
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    env:
      # The runtime is linked statically, and CUDA 12's suits the drivers of both a CUDA 12 and a CUDA 13 torch.
      CUDA_HOME: /usr/local/cuda-12.8
      GEOMOPS_CUDA: "1"
      TORCH_CUDA_ARCH_LIST: 7.5 8.0 8.6 8.9 9.0 10.0 12.0+PTX
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: source
          path: source
      - name: Install the CUDA compiler
        run: |
          curl --fail --silent --show-error --location --output /etc/yum.repos.d/cuda.repo \
            https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install --assumeyes cuda-nvcc-12-8 cuda-cudart-devel-12-8 cuda-cccl-12-8
      - run: python${{ matrix.python }} -m pip wheel --verbose --no-deps --wheel-dir built source/*.tar.gz
      # A bundled libgomp would be a second OpenMP runtime beside torch's, which hangs DataLoader's workers.
      - run: auditwheel repair --exclude libgomp.so.1 --wheel-dir dist built/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist

  release:
    needs: [sdist, wheels]
    if: ${{ !cancelled() && !failure() }} # a pure-Python package skips the wheels job
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: write
    env:
      PACKAGE: ${{ needs.sdist.outputs.package }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Test the wheel on the CPU
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install numpy pytest pytest-xdist
          case "$PACKAGE" in
            minkowskiengine | spconv) pip install ./packages/sparsetensor ;;
            scatter) pip install onnx onnxruntime onnxscript ;;
            spatial_correlation_sampler) pip install ./packages/correlation ;;
            torch_scatter) pip install ./packages/scatter torch-geometric ;;
          esac
          pip install --no-index --no-deps --only-binary :all: --find-links dist "geomops-$PACKAGE"
          OMP_WAIT_POLICY=PASSIVE python -m pytest --numprocesses=auto "packages/$PACKAGE/tests"
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
