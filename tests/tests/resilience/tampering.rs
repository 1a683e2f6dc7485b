//! Someone else changes what the agent has put in the kernel.

use std::fmt::Debug;
use std::fs;

use aya::maps::{HashMap, Map, MapData};
use lb_common::{Backend, Frontend, FrontendKey, SlotKey};
use lb_tests::{Protocol, SETTLE, Xdp, eventually};

use crate::world::{World, from_files};

type Frontends = HashMap<MapData, [u8; size_of::<FrontendKey>()], [u8; size_of::<Frontend>()]>;
type Backends = HashMap<MapData, [u8; size_of::<SlotKey>()], [u8; size_of::<Backend>()]>;

fn open<M: TryFrom<Map, Error: Debug>>(w: &World, name: &str) -> M {
    let data = MapData::from_pin(w.here().agent().bpffs().join(name)).unwrap();
    Map::HashMap(data).try_into().unwrap()
}

/// Does the damage, and waits until the agent has counted its repair and all is as it was.
#[track_caller]
fn assert_repaired(w: &World, kind: &str, damage: impl FnOnce()) {
    let series = format!("holdfast_repairs_total{{kind=\"{kind}\"}}");
    let logged = || {
        w.here()
            .proxy()
            .log()
            .matches("repaired kernel state")
            .count()
    };
    let (before, pins) = (w.inventory(), w.pins());
    let (counted, lines) = (w.here().metric(&series), logged());
    damage();
    eventually("the repair is counted and logged", SETTLE, || {
        w.here().metric(&series) > counted && logged() > lines
    });
    eventually("everything is pinned", SETTLE, || w.pins() == pins);
    w.wait_for_inventory(&before);
    for (host, to) in w.paths(&w.web) {
        eventually("web answers", SETTLE, || host.ask(Protocol::Tcp, to));
    }
}

#[test]
fn flushing_netfilter_has_no_effect() {
    let w = World::start(from_files(), &[]);
    let traffic = w.traffic();
    w.here()
        .run("for tables in iptables ip6tables; do $tables -F && $tables -t nat -F || exit; done");
    w.here().run("nft flush ruleset && conntrack -F");
    traffic.finish();
}

#[test]
fn map_entries_that_are_deleted_changed_or_added_are_repaired() {
    let w = World::start(from_files(), &["--health=off"]);
    let (mut frontends, mut backends): (Frontends, Backends) =
        (open(&w, "lb_frontends"), open(&w, "lb_backends"));
    let (frontend, settings) = frontends.iter().next().unwrap().unwrap();
    let (slot, backend) = backends.iter().next().unwrap().unwrap();
    let traffic = w.traffic();

    assert_repaired(&w, "entry", || frontends.remove(&frontend).unwrap());
    assert_repaired(&w, "entry", || backends.remove(&slot).unwrap());
    assert_repaired(&w, "entry", || {
        frontends.insert(frontend, settings.map(|_| 0), 0).unwrap()
    });
    assert_repaired(&w, "entry", || {
        backends
            .insert(slot, backend.map(|byte| byte ^ 1), 0)
            .unwrap()
    });
    assert_repaired(&w, "entry", || {
        frontends
            .insert(frontend.map(|byte| byte ^ 1), settings, 0)
            .unwrap()
    });
    assert_repaired(&w, "entry", || {
        backends
            .insert(slot.map(|byte| byte ^ 1), backend, 0)
            .unwrap()
    });
    let mut addresses: HashMap<_, [u8; 16], u32> = open(&w, "lb_addresses");
    assert_repaired(&w, "entry", || addresses.insert([7; 16], 2, 0).unwrap());
    assert_repaired(&w, "entry", || {
        let pin = w.here().agent().bpffs().join("lb_frontends_ref");
        let delete = format!("bpftool map delete pinned {} key 0 0 0 0", pin.display());
        w.here().run(&delete);
    });
    // New connections could not but suffer meanwhile.
    traffic.assert_unbroken();
}

#[test]
fn removed_pins_are_restored_and_no_connection_notices() {
    let w = World::start(from_files(), &[]);
    let (traffic, bpffs) = (w.traffic(), w.here().agent().bpffs());
    assert_repaired(&w, "pin", || {
        fs::remove_file(bpffs.join("lb_flows4")).unwrap()
    });
    assert_repaired(&w, "pin", || {
        w.pins()
            .iter()
            .for_each(|pin| fs::remove_file(bpffs.join(pin)).unwrap())
    });

    // Only the new pins keep things alive now.
    w.here().proxy().kill();
    traffic.finish();
}

/// Health is off, because only the programs keep a probe off the ports of a masqueraded connection.
#[test]
fn detached_links_are_attached_again() {
    let builder = from_files().xdp(Xdp::Generic).offload(false);
    let w = World::start(builder, &["--health=off"]);
    let (traffic, bpffs) = (w.traffic(), w.here().agent().bpffs());
    let links: Vec<_> = w
        .pins()
        .into_iter()
        .filter(|pin| pin.starts_with("link_"))
        .collect();
    assert_repaired(&w, "link", || {
        for link in &links {
            w.here().run(&format!(
                "bpftool link detach pinned {}",
                bpffs.join(link).display()
            ));
        }
    });
    eventually("every link is counted", SETTLE, || {
        w.here().metric(r#"holdfast_repairs_total{kind="link"}"#) == links.len() as f64
    });
    assert!(w.here().run("ip link show eth0").contains("xdpgeneric"));
    traffic.assert_unbroken();
}

#[test]
fn deleted_clsact_filters_are_attached_again() {
    let w = World::start(from_files(), &["--tc-attach=clsact", "--health=off"]);
    let traffic = w.traffic();
    for damage in [
        "tc filter delete dev eth0 ingress".to_owned(),
        format!("tc qdisc delete dev {} clsact", w.client.device()),
    ] {
        assert_repaired(&w, "link", || drop(w.here().run(&damage)));
    }
    traffic.assert_unbroken();
}
