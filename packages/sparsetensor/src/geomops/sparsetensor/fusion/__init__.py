"""Changes to whole models that make them faster. This is the only code that knows more than one API."""
