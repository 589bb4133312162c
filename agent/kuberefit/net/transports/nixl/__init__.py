"""One-sided reads through NIXL, over RDMA or within a host."""
