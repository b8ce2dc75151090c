"""Cases as Jobs on a Kubernetes cluster."""
