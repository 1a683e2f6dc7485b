//! The kernel objects and processes that a lab is made of.

mod cgroup;
mod daemon;
mod netns;
mod programs;
mod sandbox;
mod sockets;

pub(crate) use cgroup::{Cgroup, CgroupTree};
pub use cgroup::{remove_cgroup, sweep_cgroups};
pub use daemon::Daemon;
pub(crate) use netns::Netns;
pub use netns::output_of;
pub(crate) use programs::own_binary;
pub use programs::{agent_binary, tool};
pub(crate) use sandbox::Sandbox;
pub use sandbox::{lab_path, write_file};
pub(crate) use sockets::SocketFactory;
pub use sockets::serve_sockets;
