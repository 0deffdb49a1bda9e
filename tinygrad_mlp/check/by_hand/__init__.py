"""Hand-written gradients: calling the code as it comes, and matching its results to its inputs."""
