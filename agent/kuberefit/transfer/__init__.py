"""The data path. It knows no gRPC and takes no lock of the agent's."""
