//! What only another kernel or processor can show, in QEMU. A test's name begins with its guest's.

mod arm64;
#[expect(dead_code, reason = "the suite compat uses the rest")]
#[path = "../compat/call.rs"]
mod call;
mod conntrack;
mod entry;
mod firewalld;
mod ipvs;
mod package;
#[path = "../packet/suite/mod.rs"]
mod packet;
mod plugins;
mod sctp;
mod stage;
#[path = "../compat/table.rs"]
mod table;
mod tunnels;
mod uplinks;
#[expect(dead_code, reason = "the suite compat uses the rest")]
#[path = "../compat/world.rs"]
mod world;

use std::iter::once;
use std::process::ExitCode;

use lb_tests::harness::{self, Group};
use lb_tests::{Guest, Lab, Proxy, Source};

fn main() -> ExitCode {
    let sctp = |lab| once(table::group(lab, &[sctp::ROWS]));
    let holdfast = Lab::builder()
        .source(Source::Files)
        .proxy(Proxy::holdfast_with(&["--health=off"]));
    let guests = [
        Guest::linux("6.1")
            .on_arm64()
            .running(once(packet::group()).chain(arm64::tests()))
            .named("arm64_packets_and_story"),
        Guest::linux("6.1")
            .with_neighbours()
            .running([devices()])
            .named("devices_on_6_1"),
        Guest::linux("6.12")
            .with_neighbours()
            .running([devices()])
            .named("devices_on_6_12"),
        Guest::linux("6.1")
            .with_kubernetes()
            .running(ipvs::tests())
            .named("ipvs_migration"),
        Guest::linux("6.1")
            .running(sctp(holdfast).chain(conntrack::tests()))
            .named("sctp_under_holdfast"),
        Guest::linux("6.1")
            .with_kubernetes()
            .running(sctp(Lab::builder().proxy(Proxy::Nftables)))
            .named("sctp_under_kube_proxy"),
    ];
    harness::run(guests.into_iter().chain(package::tests()))
}

fn devices() -> Group {
    let scenes = [
        tunnels::SCENES,
        plugins::SCENES,
        uplinks::SCENES,
        entry::SCENES,
        firewalld::SCENES,
    ];
    stage::group(&scenes.concat())
}
