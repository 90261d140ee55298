"""What happens inside a network, and pages and plots about runs."""
