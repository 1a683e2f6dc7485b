//! The flow tables fill up, grow and change their size while connections are open.

use std::collections::BTreeSet;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use aya::maps::MapInfo;
use lb_tests::Family::V4;
use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Connection, Protocol, SETTLE, eventually, nth_source};
use nix::sys::socket::{setsockopt, sockopt::TcpRepair};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::world::{PORT, TARGET, World, from_files};

impl World {
    fn map_size(&self, map: &str) -> u32 {
        let map = MapInfo::from_pin(self.here().agent().bpffs().join(map));
        map.unwrap().max_entries()
    }

    #[track_caller]
    fn wait_for_problem(&self, words: &str) {
        eventually(&format!("status says {words:?}"), SETTLE, || {
            let status: Value = self.here().agent().json("status");
            status["problems"].to_string().contains(words)
        });
    }

    #[track_caller]
    fn wait_for_established_flows(&self, count: usize) {
        eventually("the flows are in the hash map", SETTLE, || {
            let entries = self.here().agent().dump("lb_flows4").len();
            if entries == 2 * count {
                Ok(())
            } else {
                Err(entries)
            }
        });
    }
}

/// Connects, and closes both sockets without a packet. The node cannot tell that from a connection
/// that is held open, and no process may have so many descriptors. Returns the source that the
/// server saw, or `None` if the SYN was dropped.
fn hold(from: SocketAddr, to: SocketAddr, server: &TcpListener) -> io::Result<Option<SocketAddr>> {
    let client = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
    client.bind(&from.into())?;
    if client
        .connect_timeout(&to.into(), Duration::from_millis(500))
        .is_err()
    {
        return Ok(None);
    }
    let (accepted, peer) = server.accept()?;
    setsockopt(&client, TcpRepair, &1)?;
    setsockopt(&accepted, TcpRepair, &1)?;
    Ok(Some(peer))
}

#[test]
fn nearly_every_port_holds_a_connection_to_one_backend_and_then_only_new_ones_fail() {
    let w = World::start(from_files(), &["--health=off"]);
    w.move_web_to(&w.backends[1..2]);
    let held = w
        .lab
        .service("held")
        .port(Tcp, PORT, TARGET + 1)
        .with_node_ports();
    w.lab.apply(&held.slices([&w.backends[1]]));
    w.lab.apply(&held);
    w.here().agent().wait_for_routes(held.cluster_ips());
    let server = w.backends[1]
        .socket(Domain::IPV4, Type::STREAM, None)
        .unwrap();
    server
        .bind(&w.backends[1].port(V4, TARGET + 1).into())
        .unwrap();
    server.set_read_timeout(Some(SETTLE)).unwrap();
    server.listen(16).unwrap();
    let (server, sources) = (TcpListener::from(server), w.lab.outside_crowd(V4));
    let (traffic, first_size) = (w.traffic(), w.map_size("lb_flows4"));

    let to = w.here().port(V4, held.node_port(PORT));
    let peers: Vec<_> = w.lab.outside().enter(|| {
        let attempts = (0..70_000).map(|n| hold(nth_source(&sources, n), to, &server).unwrap());
        attempts.map_while(|peer| peer).collect()
    });
    assert!((62_000..=64_512).contains(&peers.len()), "{}", peers.len());
    assert_eq!(BTreeSet::from_iter(&peers).len(), peers.len());
    assert!(
        w.here()
            .metric(r#"holdfast_drops_total{reason="ports_exhausted"}"#)
            > 0.0
    );
    w.wait_for_problem("no source port");
    eventually("the table has grown", SETTLE, || {
        w.map_size("lb_flows4") > first_size && !w.pins().contains("lb_flows4_old")
    });
    eventually("every connection is listed", SETTLE, || {
        let flows: Vec<Value> = w.here().agent().json("flows");
        flows
            .iter()
            .filter(|flow| flow["service"] == "default/held")
            .count()
            == peers.len()
    });
    traffic.finish();
}

#[test]
fn a_flow_that_found_the_table_full_is_promoted_once_there_is_room() {
    const ROOM: usize = 16;
    let w = World::start(from_files(), &[&format!("--max-flows={ROOM}")]);
    let connect = |_| {
        w.client
            .dial(Tcp, w.web.cluster_ip(V4, PORT))
            .connect()
            .unwrap()
    };
    let early: Vec<_> = (0..ROOM).map(connect).collect();
    w.wait_for_established_flows(ROOM);
    let late: Vec<_> = (0..ROOM / 2).map(connect).collect();
    w.wait_for_problem("raise --max-flows");

    early.into_iter().for_each(Connection::reset);
    w.wait_for_established_flows(late.len());
    for connection in late {
        connection.ask().unwrap();
    }
}

#[test]
fn every_size_takes_effect_on_a_restart_and_no_flow_or_affinity_is_lost() {
    let w = World::start(from_files(), &[]);
    let sticky = w
        .lab
        .service("sticky")
        .tcp_and_udp(PORT, TARGET)
        .with_node_ports();
    let sticky = sticky.spec(json!({ "sessionAffinity": "ClientIP" }));
    w.lab.apply(&sticky.slices(&w.backends));
    w.lab.apply(&sticky);
    w.wait_for_backends(&sticky, &w.backends);
    let affinities = || {
        let paths = w.paths(&sticky).into_iter();
        Vec::from_iter(paths.map(|(host, to)| host.ask(Udp, to).unwrap().server))
    };
    let (traffic, chosen) = (w.traffic(), affinities());
    let lru_slack = 128 * aya::util::nr_cpus().unwrap() as u32;

    for size in [2000, 50_000, 1000] {
        // These are still young when the next agent starts.
        let paths = w.paths(&w.web).into_iter();
        let young = paths.flat_map(|(host, to)| {
            Protocol::BOTH.map(|protocol| host.dial(protocol, to).connect().unwrap())
        });
        let young: Vec<_> = young.map(|flow| (flow.ask().unwrap(), flow)).collect();
        let flags = ["flows", "recent-flows", "affinities", "sockets"];
        let flags = flags.map(|name| format!("--max-{name}={size}"));
        w.restart_agent(&flags.each_ref().map(String::as_str));

        let sizes = [
            ("lb_flows4", 2 * size),
            ("lb_flows6", 2 * size),
            ("lb_young4", size / 8),
            ("lb_young6", size / 8),
            ("lb_affinity", size + lru_slack),
            ("lb_connected", size + lru_slack),
            ("lb_datagrams", size + lru_slack),
        ];
        eventually("the maps have their new sizes", SETTLE, || {
            sizes.iter().all(|(map, size)| w.map_size(map) == *size)
                && !w.pins().iter().any(|pin| pin.ends_with("_old"))
        });
        for (answer, flow) in young {
            assert_eq!(flow.ask(), Ok(answer));
        }
        traffic.assert_unbroken();
        assert_eq!(affinities(), chosen);
    }
    traffic.finish();
}
