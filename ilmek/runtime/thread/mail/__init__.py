"""What comes to a thread from outside, other than answers: signals, its children's ends, and further inputs."""
