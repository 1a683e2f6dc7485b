//! The lab: a dual-stack Kubernetes network made of network namespaces.
//!
//! ```text
//!                 outside
//!                    |
//!                 router ------------+----------------+
//!                    |               |                |
//!                 master          worker-1         worker-2      Holdfast or kube-proxy
//!           etcd, kube-apiserver    |    |           |    |
//!                                  pod  pod         pod  pod
//! ```
//!
//! Nothing in it is joined to the machine's own network, and all of it goes away with the
//! [`Lab`]. It needs root. Whatever the lab cannot do is a panic, and a panic prints the proxies'
//! logs and maps.
//!
//! ```no_run
//! use lb_tests::{Family::V4, Lab, Protocol::Tcp, SETTLE, eventually};
//!
//! let lab = Lab::builder().nodes(2).start();
//! let (client, backend) = (lab.node(0).pod("client"), lab.node(1).pod("backend"));
//! backend.serve(8080);
//!
//! let web = lab.service("web").port(Tcp, 80, 8080);
//! lab.apply(&web);
//! lab.apply(&web.slices([&backend]));
//!
//! let answer = eventually("web answers", SETTLE, || client.ask(Tcp, web.cluster_ip(V4, 80)));
//! assert_eq!(answer.server, "backend");
//! ```

mod agent;
mod cluster;
mod guest;
pub mod harness;
mod host;
mod lab;
pub mod network;
mod node;
mod proxy;
pub mod story;
mod system;
pub mod takeover;
mod traffic;
mod wait;

pub use agent::{Agent, BackendStatus};
pub use cluster::{ControlPlane, Endpoint, Object, Service, Slices, Source};
pub use guest::Guest;
pub use host::Host;
pub use lab::{Builder, Lab};
pub use network::{Addresses, Family, Shape};
pub use node::{Node, Pod};
pub use proxy::{Proxy, Xdp};
pub use system::{
    Daemon, agent_binary, lab_path, output_of, remove_cgroup, serve_sockets, sweep_cgroups, tool,
    write_file,
};
pub use traffic::{
    Answer, Attempt, Connection, Dial, Failure, Habit, HabitServer, Load, Outcome, Protocol, Rate,
    Response, Server, Tally, Timeline, nth_source,
};
pub use wait::{Condition, SETTLE, eventually};
