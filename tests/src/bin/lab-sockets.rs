//! Makes sockets for the lab from inside a node's cgroup.

fn main() -> std::io::Result<()> {
    lb_tests::serve_sockets()
}
