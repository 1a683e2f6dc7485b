//! What only another kernel or processor can show, in QEMU. `LAB_ROWS=text` runs only the scenes and
//! rows whose names contain the text.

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

use lb_tests::{Guest, Lab, Proxy, Source};

macro_rules! guests {
    ($($name:ident: $guest:expr, $work:expr;)*) => {$(
        #[test]
        fn $name() {
            $guest.run(stringify!($name), $work);
        }
    )*};
}

guests! {
    arm64_packets_and_story: Guest::linux("6.1").on_arm64(), || {
        packet::run();
        arm64::the_master_loses_power();
    };
    devices_on_6_1: Guest::linux("6.1").with_neighbours(), devices;
    devices_on_6_12: Guest::linux("6.12").with_neighbours(), devices;
    ipvs_migration: Guest::linux("6.1").with_kubernetes(), ipvs::migrate_under_traffic;
    sctp_under_holdfast: Guest::linux("6.1"), || {
        let lab = Lab::builder().source(Source::Files);
        table::run(lab.proxy(Proxy::holdfast_with(&["--health=off"])), &[sctp::ROWS]);
        conntrack::the_table_is_raised_as_by_kube_proxy();
    };
    sctp_under_kube_proxy: Guest::linux("6.1").with_kubernetes(), || {
        table::run(Lab::builder().proxy(Proxy::Nftables), &[sctp::ROWS]);
    };
}

fn devices() {
    stage::play(
        &[
            tunnels::SCENES,
            plugins::SCENES,
            uplinks::SCENES,
            entry::SCENES,
            firewalld::SCENES,
        ]
        .concat(),
    );
}
