//! Holds the stored format to `layout.txt`: every map, offset, flag and hash that outlasts an agent.
//!
//! A line that changes needs a new layout version and a migration. One that is only added may not.

use core::{mem::offset_of, net::IpAddr};

use crate::{lifecycle::*, young::*, *};

macro_rules! offsets {
    ($($type:ty: $($field:ident)+;)+) => {
        vec![$(format!(
            "{} takes {}:{}",
            stringify!($type),
            size_of::<$type>(),
            [$(format!(" {}@{}", stringify!($field), offset_of!($type, $field))),+].concat()
        )),+]
    };
}

macro_rules! bits {
    ($type:ident: $($name:ident)+) => {
        vec![$(format!("{}::{} = {:#x}", stringify!($type), stringify!($name), $type::$name.bits)),+]
    };
}

fn maps() -> Vec<String> {
    let stored = maps::ALL
        .iter()
        .filter(|spec| spec.writer != maps::Writer::OneBuild);
    let describe = |spec: &&maps::Spec| {
        let maps::Spec {
            name,
            kind,
            key_size,
            value_size,
            since,
            ..
        } = spec;
        format!("{name}: {kind:?} of {key_size} -> {value_size}, since layout {since}")
    };
    stored.map(describe).collect()
}

fn structures() -> Vec<String> {
    offsets! {
        State: route_epoch udp_epoch netns_cookie revision verdicts seed direct retry tracing synced pod_networks pod_masks;
        Settings: secret host_ifindex opens_in_hash is_draining has_suspects has_subnets has_source_rules masquerades_all spare segment_ifindex;
        FrontendKey: address port protocol audience;
        Frontend: backends affinity_seconds affinity_group masquerade has_inside drop_when_empty source_ranges node_denied retry fail_open spare;
        SlotKey: frontend slot;
        L4Address: address port protocol spare;
        MemberKey: frontend backend;
        SourceKey: frontend source;
        Interface: addresses mtu mac role direct xdp spare;
        SubnetKey: ifindex next_hop;
        AffinityKey: group client;
        Affinity: backend used_at;
        Connection: dialled frontend backend;
        DatagramKey: cookie peer peer_is_backend;
        FragmentKey: source destination id protocol hook spare;
        Traffic: used_at answered_at refused_at stalled_at waiting_since witnessed_at witnesses vouched_at witness answered other_answered_at told_at waiter;
        Suspect: heard_at told_at resets;
        Exchanges: asked served unanswered told_at;
        ClientKey: client dialled;
        Failure: backend at;
        Usage: packets bytes;
        Trace: caller backend client_port decision;
        Announcer: ifindex heartbeat mac spare;
        Sighting: address mac voice spare;
        Ports: source destination;
        NextHop: ifindex destination_mac source_mac;
        FlowState: status opened_at seen_at client server;
        TcpEnd: isn acknowledged;
        Tuple<Ipv4>: source destination ports;
        Tuple<Address>: source destination ports;
        FlowKey<Ipv4>: tuple protocol hook spare;
        FlowKey<Address>: tuple protocol hook spare;
        Flow<Ipv4>: to flags phase retries seen_at checked next_hop address_delta port_delta isn opened_at spare;
        Flow<Address>: to flags phase retries seen_at checked next_hop address_delta port_delta isn opened_at spare;
        Record<Ipv4>: from to flags protocol retries checked reply_position state;
        Record<Address>: from to flags protocol retries checked reply_position state;
        Mac: octets spare;
        Peer: address name;
        Inquiry: tuple sequence acknowledgement last_hop protocol tcp_flags spare;
        Handoff<Ipv4>: flow peer last_hop;
        Handoff<Address>: flow peer last_hop;
        Bucket<Ipv4>: tags records;
        Bucket<Address>: tags records;
    }
}

fn hashes<A: Family>(client: &str, server: &str) -> Vec<String> {
    const SECRET: u64 = 0x0123_4567_89ab_cdef;
    let [source, destination] =
        [client, server].map(|text| A::narrow(&text.parse::<IpAddr>().unwrap().into()));
    let key = FlowKey {
        tuple: Tuple {
            source,
            destination,
            ports: Ports {
                source: 40_000,
                destination: 443,
            },
        },
        protocol: protocol::TCP,
        hook: Hook::EGRESS,
        spare: 0,
    };
    let (of_client, of_key) = hash::flow_key(SECRET, &key);
    let tag = Tag::EMPTY.claimed().named(Name::new(of_client, of_key));
    let tag = tag.updated(Status::AWAITS_REPLY, Ticks::from_nanos(1 << 40));
    let marks = [false, true]
        .map(|is_request| hash::flow_filter(&destination, 443, Hook::EGRESS, is_request));
    vec![
        format!(
            "{client} to {server}: key {of_key:#x}, bucket {}, tag {:#x}",
            hash::scale(of_key as u32, 4096),
            tag.bits
        ),
        format!(
            "{server}: flow filter {marks:?}, VIP filter {}",
            hash::vip_filter(&destination.widen())
        ),
        format!(
            "{server}: ports {:?}",
            [0, 1, 2].map(|n| hash::shuffle(hash::address(SECRET, &destination), n))
        ),
    ]
}

#[test]
fn the_stored_format_is_as_recorded() {
    let lines = [
        vec![format!("layout {LAYOUT_VERSION}")],
        maps(),
        structures(),
        bits!(FlowFlags: REPLY SERVICE DIRECT HAIRPIN MASQUERADE HAS_FALLBACK CLASHED FINISHED
            UNRESOLVED XDP_TARGET HOST CONTESTED AWAITS_REPLY RESET_IN_DOUBT OPENED_AT_EGRESS),
        bits!(Status: ANSWERED ESTABLISHED CLOSED CLIENT_FIN SERVER_FIN RESET_IN_DOUBT CLASHED
            HAS_FALLBACK AWAITS_REPLY AWAITS_SECOND_REPLY STREAM DATAGRAMS),
        vec![format!("worker-1 is {:#x}", NodeId::of("worker-1").id)],
        hashes::<Ipv4>("192.0.2.1", "10.96.0.1"),
        hashes::<Address>("2001:db8::1", "fd00:96::1"),
    ];
    let found = lines.concat().join("\n") + "\n";
    assert!(found == include_str!("layout.txt"), "it is now:\n{found}");
}
