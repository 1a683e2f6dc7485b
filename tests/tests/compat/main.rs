//! Holdfast does what kube-proxy does.
//!
//! One table of behaviours, in [`rows`], runs against the real kube-proxy, against Holdfast and
//! against clusters that have both. Each row in each lab is a test, named `lab::row`.

mod call;
mod churn;
mod conflicts;
mod differential;
mod habits;
mod quirks;
mod rows;
mod settings;
mod table;
mod takeover;
mod world;

use std::process::ExitCode;

use lb_tests::Shape::{Bridge, Routed, Tunnel, Vxlan};
use lb_tests::harness::{self, Group};
use lb_tests::{Lab, Proxy, Shape, Xdp};

use crate::world::HERE;

/// The seed of the random tests, which `LAB_SEED` overrides.
fn seed() -> u64 {
    let seed = std::env::var("LAB_SEED").map_or(1, |seed| seed.parse().expect("a numeric seed"));
    println!("LAB_SEED={seed}");
    seed
}

fn main() -> ExitCode {
    let groups = [
        churn::tests(),
        conflicts::tests(),
        differential::tests(),
        tidy_labs(),
        untidy_labs(),
        settings::tests(),
        takeover::tests(),
    ];
    harness::run(groups.into_iter().flatten())
}

/// Runs a table of rows in each of the named labs.
macro_rules! labs {
    ($rows:expr; $($name:ident: $lab:expr,)*) => {
        vec![$(table::group($lab, $rows).named(stringify!($name))),*]
    };
}

fn kube_proxy(shape: Shape) -> lb_tests::Builder {
    Lab::builder().proxy(Proxy::Nftables).shape(shape)
}

fn holdfast(shape: Shape, xdp: Xdp) -> lb_tests::Builder {
    Lab::builder().shape(shape).xdp(xdp)
}

/// For Holdfast, each shape is run with and without XDP, and with and without checksum offload.
fn tidy_labs() -> Vec<Group> {
    labs! {
        rows::ALL;
        holdfast_on_bridge_with_offload: holdfast(Bridge, Xdp::Off),
        holdfast_on_bridge_with_xdp: holdfast(Bridge, Xdp::Native).offload(false),
        holdfast_on_routed_with_offload: holdfast(Routed, Xdp::Off),
        holdfast_on_routed_with_generic_xdp: holdfast(Routed, Xdp::Generic).offload(false),
        holdfast_on_tunnel_with_offload: holdfast(Tunnel, Xdp::Off),
        holdfast_on_tunnel_with_xdp: holdfast(Tunnel, Xdp::Native).offload(false),
        holdfast_on_vxlan: holdfast(Vxlan, Xdp::Off).offload(false),
        holdfast_on_vxlan_with_xdp_and_offload: holdfast(Vxlan, Xdp::Native),

        kube_proxy_on_bridge: kube_proxy(Bridge),
        kube_proxy_on_tunnel: kube_proxy(Tunnel).offload(false),

        mixed_with_clients_on_holdfast: kube_proxy(Bridge).offload(false).proxy_on(HERE, Proxy::holdfast()),
        mixed_with_clients_on_kube_proxy: holdfast(Vxlan, Xdp::Off).proxy_on(HERE, Proxy::Nftables),
    }
}

fn untidy_labs() -> Vec<Group> {
    labs! {
        rows::UNTIDY;
        kube_proxy_on_untidy_nodes: kube_proxy(Routed),
        holdfast_on_untidy_nodes: holdfast(Routed, Xdp::Off),
        holdfast_on_untidy_nodes_with_xdp: holdfast(Routed, Xdp::Native).offload(false),
    }
}
