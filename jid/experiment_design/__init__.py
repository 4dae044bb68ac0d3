"""The search for inputs that identify a system well."""
