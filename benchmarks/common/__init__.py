"""The models, inputs and checks that the benchmark scripts import."""
