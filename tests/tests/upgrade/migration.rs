//! From the released agent to this build and back, under traffic.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use std::{fs, thread};

use aya::maps::MapInfo;
use aya::programs::links::{FdLink, PinnedLink};
use lb_tests::Protocol::Tcp;
use lb_tests::{Lab, Proxy, SETTLE, Source, Xdp, eventually};

use crate::world::World;

const TCX: &str = "--tc-attach=auto";
const CLSACT: &str = "--tc-attach=clsact";
/// With this, an eviction can only have been carried over.
const NEVER_EVICT: &str = "--probe-fall=100";

fn upgrade(attach: &str, apiserver_is_up: bool) {
    let w = World::start(Lab::builder(), Proxy::released_with(&[attach]));
    let mut traffic = w.traffic();
    if !apiserver_is_up {
        w.lab.apiserver(0).kill();
    }
    w.here().proxy().stop();
    w.start_proxy(Proxy::holdfast_with(&[attach, NEVER_EVICT]));
    traffic.assert_intact();
    traffic.open_more();
    // Without the snapshot, an agent that has no apiserver would know the Services by no name.
    let backends = w.here().agent().backends();
    let evicted: Vec<_> = backends.iter().filter(|b| b.state == "evicted").collect();
    assert_eq!(evicted.len(), 2, "{backends:?}");
    assert!(evicted[0].services[0].ends_with("/frail"), "{evicted:?}");
    traffic.finish();
}

#[test]
fn an_upgrade_on_tcx_loses_nothing() {
    upgrade(TCX, true);
}

#[test]
fn an_upgrade_on_tcx_without_the_apiserver_loses_nothing() {
    upgrade(TCX, false);
}

#[test]
fn an_upgrade_on_clsact_loses_nothing() {
    upgrade(CLSACT, true);
}

#[test]
fn an_upgrade_on_clsact_without_the_apiserver_loses_nothing() {
    upgrade(CLSACT, false);
}

/// Each pin, with the id of its map or of its link's program.
fn pins(w: &World) -> BTreeMap<String, u32> {
    let entries = fs::read_dir(w.here().agent().bpffs()).unwrap().flatten();
    let pins = entries.filter_map(|entry| {
        let name = entry.file_name().into_string().unwrap();
        let id = if name.starts_with("link_") {
            let link = FdLink::from(PinnedLink::from_pin(entry.path()).ok()?);
            link.info().ok()?.program_id()
        } else if name.starts_with("lb_") {
            MapInfo::from_pin(entry.path()).ok()?.id()
        } else {
            return None;
        };
        Some((name, id))
    });
    pins.collect()
}

/// Kills the new agent again and again, each time just after it has replaced or removed something
/// of the release's.
fn upgrade_with_kills(attach: &str, xdp: Xdp) {
    let builder = Lab::builder().xdp(xdp).offload(false);
    let w = World::start(builder, Proxy::released_with(&[attach]));
    let mut traffic = w.traffic();
    w.lab.apiserver(0).kill();
    w.here().proxy().stop();

    let released = pins(&w);
    let left_of_release = || -> BTreeSet<_> {
        let pins = pins(&w).into_iter();
        pins.filter(|(name, id)| released.get(name) == Some(id))
            .collect()
    };
    let proxy = Proxy::holdfast_with(&[attach, NEVER_EVICT]);
    let mut kills = 0;
    // Filters of clsact have no pins to watch, so the pauses spread the kills over their swaps.
    for pause in (0..16).map(|round| Duration::from_millis(round % 4)) {
        let before = left_of_release();
        w.here().start_proxy(proxy.clone());
        let agent = w.here().proxy();
        let is_up = || agent.log().contains("serving from saved state");
        let deadline = std::time::Instant::now() + 3 * SETTLE;
        while left_of_release() == before && !is_up() {
            assert!(agent.is_running() && std::time::Instant::now() < deadline);
        }
        thread::sleep(pause);
        agent.kill();
        traffic.assert_intact();
        traffic.open_more();
        if left_of_release() == before {
            break;
        }
        kills += 1;
    }
    assert!(kills > 0, "the new agent replaced nothing");
    w.start_proxy(proxy);
    traffic.finish();
}

#[test]
fn kills_in_mid_migration_on_tcx_and_xdp_lose_nothing() {
    upgrade_with_kills(TCX, Xdp::Generic);
}

#[test]
fn kills_in_mid_migration_on_clsact_lose_nothing() {
    upgrade_with_kills(CLSACT, Xdp::Off);
}

#[test]
fn the_release_refuses_the_new_pins_while_the_node_forwards_and_runs_after_a_cleanup() {
    let builder = Lab::builder().source(Source::Files);
    let w = World::start(builder, Proxy::released_with(&[]));
    w.here().proxy().stop();
    w.start_proxy(Proxy::holdfast());
    let traffic = w.traffic();
    w.here().proxy().stop();

    w.here().start_proxy(Proxy::released_with(&[]));
    let released = w.here().proxy();
    eventually("the release gives up", SETTLE, || !released.is_running());
    let log = released.log();
    assert!(
        log.contains("layout 2") && log.contains("lb-agent cleanup"),
        "{log}"
    );
    traffic.finish();

    w.start_proxy(Proxy::holdfast());
    w.here().proxy().stop();
    w.here().agent().cleanup();
    w.start_proxy(Proxy::released_with(&[]));
    for (host, to) in w.paths(&w.web) {
        host.ask(Tcp, to).unwrap();
    }
}
