"""The public functions: arguments in, problem built, plan run."""
