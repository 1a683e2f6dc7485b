//! `--announce`: each address is answered for by one node, and passes to another when it must.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use lb_tests::Protocol::Tcp;
use lb_tests::network::NODES;
use lb_tests::{
    Addresses, Builder, Family, Host, Lab, Node, Pod, Proxy, SETTLE, Service, Source, eventually,
};
use serde_json::{Value, json};

use crate::holders::{
    ANNOUNCE, announced, held_by, wait_for_agreement, wait_for_holders, wait_for_router,
};

const PORT: u16 = 8080;
const TAKEOVERS: &str = "holdfast_takeovers_total";
/// The lab's nodes 1 and 2 each rank first for addresses of both families among this many.
const SERVICES: u16 = 8;

/// Three nodes that announce, and a backend on the master, which stays up.
struct World {
    backend: Pod,
    lab: Lab,
}

fn vips(number: u16) -> Addresses {
    NODES.host(100 + number)
}

impl World {
    fn new() -> Self {
        Self::start(Lab::builder().source(Source::Files))
    }

    /// Without offload, a wrong checksum is noticed.
    fn start(builder: Builder) -> Self {
        let lab = (builder.proxy(Proxy::holdfast_with(&[ANNOUNCE])))
            .offload(false)
            .start();
        let backend = lab.node(0).pod("backend");
        backend.serve(PORT);
        Self { backend, lab }
    }

    fn nodes<const N: usize>(&self, indexes: [usize; N]) -> [&Node; N] {
        indexes.map(|index| self.lab.node(index))
    }

    fn all(&self) -> Vec<&Node> {
        self.lab.nodes().iter().collect()
    }

    fn service(&self, number: u16) -> Service {
        let service = self.lab.service(&format!("web-{number}"));
        service.port(Tcp, 80, PORT).load_balancer(vips(number))
    }

    fn publish(&self, service: &Service) {
        self.lab.apply(&service.slices([&self.backend]));
        self.lab.apply(service);
    }

    /// Makes some Services, and returns their addresses.
    fn expose(&self, numbers: std::ops::Range<u16>) -> Vec<IpAddr> {
        let expose = |number| {
            self.publish(&self.service(number));
            vips(number).both()
        };
        numbers.flat_map(expose).collect()
    }

    /// The same, once they have spread and each has served a client.
    fn expose_settled(&self) -> Vec<IpAddr> {
        let addresses = self.expose(0..SERVICES);
        wait_for_agreement(&self.all(), &addresses);
        self.all().into_iter().for_each(wait_for_groups);
        self.reach(&addresses);
        addresses
    }

    #[track_caller]
    fn reach(&self, addresses: &[IpAddr]) {
        for &address in addresses {
            let dial = self.lab.outside().dial(Tcp, (address, 80).into());
            eventually(&format!("{address} serves"), SETTLE, || {
                dial.timeout(Duration::from_millis(300)).ask()
            });
        }
    }

    /// The next client makes the router ask.
    fn make_router_forget(&self) {
        self.lab.router().ip("neighbour flush dev switch");
    }

    /// Takes a node off the segment or puts it back. It runs on, and its link stays up.
    fn set_connected(&self, node: &Node, is_connected: bool) {
        let master = if is_connected {
            "master switch"
        } else {
            "nomaster"
        };
        (self.lab.router()).ip(&format!("link set dev {} {master}", node.name()));
    }

    #[track_caller]
    fn wait_for_move(&self, nodes: &[&Node], addresses: &[IpAddr]) {
        wait_for_router(&self.lab, nodes, addresses);
    }
}

/// What a node holds, which must be something in each family.
#[track_caller]
fn share_of(node: &Node) -> Vec<IpAddr> {
    let held = held_by(node);
    let has_both = held.iter().any(IpAddr::is_ipv4) && held.iter().any(IpAddr::is_ipv6);
    assert!(has_both, "{} holds only {held:?}", node.name());
    held
}

#[track_caller]
fn wait_for_share(node: &Node, share: &[IpAddr]) {
    eventually(&format!("{} holds {share:?}", node.name()), SETTLE, || {
        let held = held_by(node);
        (held == share).then_some(()).ok_or(held)
    });
}

fn takeovers(nodes: &[&Node], reason: &str) -> usize {
    let series = format!("{TAKEOVERS}{{reason=\"{reason}\"}}");
    nodes.iter().map(|node| node.metric(&series) as usize).sum()
}

/// A node joins an address's multicast group only after it has taken the address.
fn wait_for_groups(node: &Node) {
    eventually("the node has joined its groups", SETTLE, || {
        groups(node) == held_by(node).iter().filter(|it| it.is_ipv6()).count()
    });
}

fn groups(node: &Node) -> usize {
    node.run("ip -6 address show dev eth0")
        .matches("autojoin")
        .count()
}

#[test]
fn a_dead_nodes_share_moves_and_comes_back_and_nothing_else_does() {
    let world = World::new();
    let addresses = world.expose_settled();
    let ([victim], others) = (world.nodes([1]), world.nodes([0, 2]));
    let (share, kept) = (share_of(victim), others.map(held_by));
    assert_eq!(victim.metric("holdfast_address_held") as usize, share.len());

    let connect = |address: &IpAddr| {
        let dial = world.lab.outside().dial(Tcp, (*address, 80).into());
        let connection = dial.timeout(SETTLE).connect().unwrap();
        connection.ask().unwrap();
        connection
    };
    let connections = Vec::from_iter(share.iter().map(connect));

    victim.cut();
    world.wait_for_move(&others, &share);
    for connection in connections {
        assert_eq!(connection.ask().unwrap().server, "backend");
    }
    world.reach(&addresses);
    // A stand-by that is slow to get the CPU may take an address from the other, by rank.
    assert!(takeovers(&others, "silence") >= share.len());
    let mut heirs = wait_for_agreement(&others, &share).into_iter().zip(&share);
    let is_first_heir = |(heir, address): &(&Node, &IpAddr)| {
        announced(heir, **address)["why"] == "worker-1 stopped answering"
    };
    let (heir, &address) = heirs.find(is_first_heir).unwrap();
    let service = announced(heir, address)["services"][0].clone();
    for command in [&["status"][..], &["explain", service.as_str().unwrap()]] {
        let text = heir.agent().try_run(command).unwrap();
        let mut rows = text
            .lines()
            .filter(|row| row.starts_with(&format!("{address} ")));
        let is_told =
            |row: &str| row.contains(heir.name()) && row.ends_with("worker-1 stopped answering");
        assert!(rows.any(is_told), "{text}");
    }
    let status: Value = heir.agent().json("status");
    let recent = status["announcement"]["recentTakeovers"]
        .as_array()
        .unwrap();
    assert!(recent.iter().any(|it| it["from"] == "worker-1"));

    victim.restore();
    wait_for_agreement(&world.all(), &addresses);
    assert_eq!(
        (held_by(victim), others.map(held_by)),
        (share.clone(), kept)
    );
    world.wait_for_move(&[victim], &share);
}

#[test]
fn a_router_that_ignores_announcements_follows_too() {
    let world = World::new();
    let router = world.lab.router();
    router.sysctl("ipv4/conf/switch/drop_gratuitous_arp", "1");
    router.sysctl("ipv6/conf/switch/drop_unsolicited_na", "1");
    // That drops every advertisement, so the router can learn only from solicitations.
    let addresses = world.expose(0..SERVICES);
    wait_for_agreement(&world.all(), &addresses);
    let share = share_of(world.lab.node(1));
    world.wait_for_move(&world.nodes([1]), &share);

    world.lab.node(1).cut();
    world.wait_for_move(&world.nodes([0, 2]), &share);
}

#[test]
fn a_holder_without_an_agent_keeps_answering_and_yields_once_it_has_been_replaced() {
    let world = World::new();
    // The switch passes solicitations only to the members of their group.
    world.lab.router().ip(
        "link set switch type bridge mcast_query_response_interval 10 mcast_query_interval 100
         link set switch type bridge mcast_snooping 1 mcast_querier 1",
    );
    let addresses = world.expose_settled();
    let ([holder], others) = (world.nodes([1]), world.nodes([0, 2]));
    let share = share_of(holder);

    holder.proxy().kill();
    // Some of these rank it first, and it knows of none.
    let newer = world.expose(SERVICES..2 * SERVICES);
    wait_for_holders(&others, &newer);
    eventually("its agent is missed", SETTLE, || {
        let why = announced(others[0], share[0])["why"].to_string();
        why.contains("without its agent").then_some(()).ok_or(why)
    });
    world.make_router_forget();
    world.reach(&addresses);
    world.wait_for_move(&[holder], &share);
    assert_eq!(takeovers(&others, "silence"), 0);

    // An agent that has never heard it still knows it from a foreign host.
    others[1].proxy().kill();
    others[1].proxy().start();
    others[1].wait_for_proxy();
    for &address in &share {
        eventually("the holder is taken for a node", SETTLE, || {
            let entry = announced(others[1], address);
            (entry["state"] == "elsewhere").then_some(()).ok_or(entry)
        });
    }

    world.set_connected(holder, false);
    world.wait_for_move(&others, &share);
    // Only the stand-ins' probes can find it now, since their claims have all been sent.
    eventually("the takeover is some seconds old", SETTLE, || {
        let heirs = wait_for_holders(&others, &share);
        let age =
            |(heir, address): (&&Node, &IpAddr)| announced(heir, *address)["secondsHeld"].as_f64();
        heirs.iter().zip(&share).all(|held| age(held) > Some(3.5))
    });
    assert_eq!(held_by(holder), share);
    world.set_connected(holder, true);
    wait_for_share(holder, &[]);
    world.make_router_forget();
    world.reach(&addresses);
}

#[test]
fn a_split_leaves_a_holder_on_each_side_and_one_when_it_heals() {
    let world = World::new();
    let addresses = world.expose_settled();
    let ([loner], others) = (world.nodes([1]), world.nodes([0, 2]));
    let share = share_of(loner);

    world.set_connected(loner, false);
    wait_for_holders(&[loner], &addresses);
    world.wait_for_move(&others, &addresses);

    world.set_connected(loner, true);
    wait_for_share(loner, &share);
    world.wait_for_move(&world.all(), &addresses);
}

#[test]
fn loss_and_a_starved_agent_move_nothing() {
    let world = World::new();
    let addresses = world.expose_settled();
    let count = || Vec::from_iter(world.all().iter().map(|node| node.metric(TAKEOVERS)));
    let before = count();
    let drop_some = "{ type filter hook ingress device eth0 priority 0; numgen random mod 100 < 2 counter drop; }";
    let ports = world.all().into_iter().map(|node| {
        let name = node.name();
        format!("chain {name} {}\n", drop_some.replace("eth0", name))
    });
    (world.lab.router()).nft(&format!(
        "table netdev loss {{\n{}}}",
        String::from_iter(ports)
    ));

    let starving = world.lab.node(1).starve_proxy();
    let end = Instant::now() + Duration::from_secs(4);
    eventually("frames have been lost for a while", SETTLE, || {
        let counters = world.lab.router().run("nft list table netdev loss");
        Instant::now() >= end && !counters.contains("packets 0 ")
    });
    drop(starving);
    world.reach(&addresses);
    assert_eq!(count(), before);
}

#[test]
fn a_stopping_agent_hands_over_and_the_last_leaves_its_datapath_answering() {
    let world = World::new();
    let addresses = world.expose_settled();
    let [last, first, second] = world.nodes([0, 1, 2]);
    let share = share_of(first);

    first.proxy().stop();
    wait_for_share(first, &[]);
    world.wait_for_move(&[last, second], &share);
    assert!(takeovers(&[last, second], "handover") >= share.len());

    second.proxy().stop();
    world.wait_for_move(&[last], &addresses);
    last.proxy().stop();
    world.make_router_forget();
    world.reach(&addresses);

    // An agent that is no longer to announce undoes what its predecessor did.
    assert_ne!(groups(last), 0);
    last.start_proxy(Proxy::holdfast());
    last.wait_for_proxy();
    assert_eq!((held_by(last), groups(last)), (vec![], 0));
    assert_eq!(
        last.agent().json::<Value>("status")["announcement"],
        Value::Null
    );
}

#[test]
fn only_a_node_with_a_usable_backend_holds_a_local_services_address() {
    let world = World::new();
    let [master, one, two] = world.nodes([0, 1, 2]);
    let pods = [one.pod("one"), two.pod("two")];
    let servers = pods.each_ref().map(|pod| pod.serve(PORT));
    let service = world
        .service(0)
        .spec(json!({ "externalTrafficPolicy": "Local" }));
    let addresses = vips(0).both();
    world.lab.apply(&service);

    for (node, pod) in [(master, &world.backend), (one, &pods[0]), (two, &pods[1])] {
        world.lab.apply(&service.slices([pod]));
        wait_for_share(node, &addresses);
        wait_for_holders(&world.all(), &addresses);
        world.reach(&addresses);
    }
    let why = announced(master, addresses[0])["why"].to_string();
    assert!(why.contains("no usable backend"), "{why}");

    // The apiserver never hears that the holder's backend has died.
    world.lab.apply(&service.slices(&pods));
    eventually("both nodes have a backend", SETTLE, || {
        [one, two].iter().all(|node| {
            !announced(node, addresses[0])["why"]
                .to_string()
                .contains("no usable")
        })
    });
    let holder = wait_for_agreement(&[one, two], &addresses[..1])[0];
    let (dead, heir) = if holder.name() == one.name() {
        (0, two)
    } else {
        (1, one)
    };
    servers[dead].stop();
    world.reach(&addresses);
    wait_for_share(heir, &addresses);

    world.lab.apply(&service.slices(Vec::<&Pod>::new()));
    for node in world.all() {
        wait_for_share(node, &[]);
    }
}

#[test]
fn an_excluded_node_another_class_and_a_deleted_service_are_not_announced() {
    let world = World::new();
    let classy = world
        .service(SERVICES)
        .spec(json!({ "loadBalancerClass": "example.com/other" }));
    world.publish(&classy);
    let external = world.lab.service("external").port(Tcp, 80, PORT);
    let external = external.external_ips(vips(SERVICES + 1));
    world.publish(&external);
    let addresses = world.expose_settled();
    world.reach(&vips(SERVICES + 1).both());
    for node in world.all() {
        assert_eq!(announced(node, vips(SERVICES).v4.into()), Value::Null);
    }
    world.lab.delete(&external);

    let ([node], others) = (world.nodes([1]), world.nodes([0, 2]));
    share_of(node);
    let mut manifest = node.manifest();
    manifest["metadata"]["labels"]["node.kubernetes.io/exclude-from-external-load-balancers"] =
        "".into();
    world.lab.apply(&manifest);
    wait_for_share(node, &[]);
    world.wait_for_move(&others, &addresses);
    eventually("the deleted Service's addresses are let go", SETTLE, || {
        others.map(held_by).concat().len() == addresses.len()
    });

    node.proxy().stop();
    world.lab.apply(&node.manifest());
    node.start_proxy(Proxy::holdfast_with(&[
        ANNOUNCE,
        "--load-balancer-class=example.com/other",
    ]));
    wait_for_share(node, &vips(SERVICES).both());
}

#[test]
fn a_foreign_hosts_address_and_a_nodes_own_are_left_alone() {
    let world = World::new();
    let (router, [master, owner]) = (world.lab.router(), world.nodes([0, 2]));
    let [foreign, free] = [vips(0), vips(1)];
    router.ip(&NODES.add(foreign, "switch"));
    let own = world.lab.service("own").port(Tcp, 80, PORT);
    world.publish(&own.external_ips(owner.addresses()));
    world.expose(0..2);

    let holders = wait_for_agreement(&world.all(), &free.both());
    for address in foreign.both() {
        let words = [&format!("{address} is not announced"), "02:00:00:00:00:01"];
        master.agent().wait_for_problem(&words);
    }
    for address in owner.addresses().both() {
        assert_eq!(announced(master, address)["state"], "refused");
    }
    let mut held = Vec::from_iter(world.all().into_iter().flat_map(held_by));
    held.sort();
    assert_eq!(held, free.both());

    // The foreign host gives up one address, and takes another that is in use.
    router.ip(&NODES.add(foreign, "switch").replace("add ", "delete "));
    router.ip(&NODES.add(free, "switch"));
    for (address, holder) in free.both().into_iter().zip(holders) {
        let words = [&format!("{address} has two holders"), "02:00:00:00:00:01"];
        holder.agent().wait_for_problem(&words);
        assert!(holder.metric("holdfast_contested_addresses") >= 1.0);
        assert!(holder.metric("holdfast_duplicate_holders_total") >= 1.0);
    }
    wait_for_holders(&world.all(), &foreign.both());
    world.reach(&foreign.both());
}

#[test]
fn only_the_segments_device_answers_and_only_frames_that_are_for_it() {
    let world = World::start(Lab::builder().nodes(1).source(Source::Files));
    let (node, router) = (world.lab.node(0), world.lab.router());
    let addresses = world.expose(0..1);
    world.reach(&addresses);
    // Makes a host confirm an entry by unicast, and says whether that was answered.
    let confirms = |host: &Host, device: &str, address: IpAddr, mac: &str| {
        let family = if address.is_ipv6() { "ipv6" } else { "ipv4" };
        host.sysctl(&format!("{family}/neigh/{device}/retrans_time_ms"), "100");
        host.ip(&format!(
            "neighbour replace {address} dev {device} lladdr {mac} nud probe"
        ));
        eventually("the host has made up its mind", SETTLE, || {
            let entry = host.run(&format!("ip neighbour show {address} dev {device}"));
            (!entry.contains("PROBE")).then(|| !entry.contains("FAILED"))
        })
    };
    let pod_gateway = node.run(&format!("ip -br link show {}", world.backend.device()));
    let pod_gateway = pod_gateway.split_whitespace().nth(2).unwrap();
    // Its claims would confirm the router's entries too.
    node.proxy().kill();
    for address in addresses {
        assert!(confirms(
            router,
            "switch",
            address,
            &node.link("eth0").address
        ));
        assert!(!confirms(router, "switch", address, "02:00:00:00:00:99"));
        assert!(!confirms(&world.backend, "eth0", address, pod_gateway));
    }
}

#[test]
fn addresses_come_back_after_a_reboot_with_no_apiserver() {
    let world = World::start(Lab::builder().nodes(2));
    let addresses = world.expose(0..2);
    wait_for_agreement(&world.all(), &addresses);
    world.all().into_iter().for_each(wait_for_groups);
    world.lab.apiserver(0).kill();
    for node in world.all() {
        node.proxy().stop();
    }
    assert_ne!(world.all().into_iter().map(groups).sum::<usize>(), 0);
    for node in world.all() {
        node.agent().lose_kernel_state();
        assert_eq!(groups(node), 0);
    }
    world.make_router_forget();
    for family in Family::BOTH {
        let dial = world
            .lab
            .outside()
            .dial(Tcp, (vips(0).of(family), 80).into());
        assert!(dial.timeout(Duration::from_millis(300)).ask().is_err());
    }

    for node in world.all() {
        node.proxy().start();
    }
    world.reach(&addresses);
    wait_for_agreement(&world.all(), &addresses);
    world.set_connected(world.lab.node(1), false);
    world.wait_for_move(&world.nodes([0]), &addresses);
}
