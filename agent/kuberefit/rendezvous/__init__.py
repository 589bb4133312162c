"""The directory of who holds what, with its gRPC server and client."""
