//! Random odd packets. `LAB_SEED` picks other ones.

use std::iter::repeat_with;

use etherparse::{Ethernet2Header, IpNumber, Ipv4Header, Ipv6Header};
use fastrand::Rng;
use lb_tests::{Family, Protocol};

use super::hook::{Hook, Outcome, Verdict};
use super::icmp::errors;
use super::rig::{Hooks, Rig};
use super::wire::{Checksum, Packet, Transport};
use super::{Case, cases};

pub const CASES: &[Case] = cases![
    what_is_not_ours_comes_out_byte_for_byte,
    odd_packets_of_ours_are_translated_exactly,
    tagged_frames_and_cut_headers_open_no_flow,
    an_error_may_quote_anything,
    tc_and_xdp_agree,
];

const ROUNDS: usize = 300;
const EXTENSIONS: [IpNumber; 2] = [
    IpNumber::IPV6_ROUTE_HEADER,
    IpNumber::IPV6_DESTINATION_OPTIONS,
];

fn seeded() -> Rng {
    Rng::with_seed(
        std::env::var("LAB_SEED").map_or(1, |seed| seed.parse().expect("a numeric seed")),
    )
}

fn protocol(rng: &mut Rng) -> Protocol {
    rng.choice(Protocol::BOTH).unwrap()
}

fn noise(rng: &mut Rng, most: usize) -> Vec<u8> {
    let length = rng.usize(..=most);
    repeat_with(|| rng.u8(..)).take(length).collect()
}

/// Still valid, and still able to open a flow: with options, without a checksum, or a first fragment.
fn odd(rng: &mut Rng, mut packet: Packet) -> Packet {
    packet.payload = noise(rng, 200);
    if rng.bool() {
        packet
            .options
            .extend(rng.bool().then_some(IpNumber::IPV6_HEADER_HOP_BY_HOP));
        packet
            .options
            .extend((0..rng.usize(..=3)).map(|_| rng.choice(EXTENSIONS).unwrap()));
    }
    if packet.transport == Transport::Udp && rng.u8(..4) == 0 {
        packet.checksum = Checksum::Zero;
    }
    if packet.segment_length() > 24 && rng.u8(..4) == 0 {
        packet.fragment = Some((
            rng.u16(..),
            0..8 * rng.usize(3..packet.segment_length().div_ceil(8)),
        ));
    }
    packet
}

/// The kernel runs no test on a frame that ends sooner.
fn shortest_frame(family: Family) -> usize {
    Ethernet2Header::LEN
        + if family == Family::V4 {
            Ipv4Header::MIN_LEN
        } else {
            Ipv6Header::LEN
        }
}

#[track_caller]
fn assert_untouched(hook: &Hook, bytes: &[u8]) {
    let outcome = hook.run_bytes(bytes);
    assert!(
        outcome.verdict == Verdict::Pass && outcome.bytes == bytes,
        "{bytes:02x?} became {outcome:02x?}"
    );
}

fn what_is_not_ours_comes_out_byte_for_byte(rig: &Rig, at: &Hooks, family: Family) {
    let rng = &mut seeded();
    for _ in 0..3 * ROUNDS {
        // Our addresses, but never our ports.
        let hosts = [rig.node().addresses(), rig.remote.addresses()];
        let to = (rng.choice(hosts).unwrap().of(family), rng.u16(40_000..)).into();
        let plain = rig
            .outsider_calls(&rig.web, protocol(rng), family)
            .with_destination(to);
        let mut packet = odd(rng, plain);
        let length = packet.segment_length();
        match rng.u8(..6) {
            0 => packet.vlan = Some(rng.u16(..)),
            1 => packet
                .options
                .extend([IpNumber::IPV6_DESTINATION_OPTIONS; 6]),
            2 => {
                let start = 8 * rng.usize(..=length / 8);
                packet.fragment = Some((rng.u16(..), start..rng.usize(start..=length)));
            }
            3 if packet.transport != Transport::Udp => packet = packet.with_flags(rng.u8(..)),
            _ => {}
        }
        let mut bytes = packet.bytes();
        if rng.bool() {
            bytes.truncate(rng.usize(shortest_frame(family)..=bytes.len()));
        }
        if rng.bool() {
            let position = rng.usize(Ethernet2Header::LEN..shortest_frame(family));
            bytes[position] = rng.u8(..);
        }
        for hook in [
            &at.pod_in,
            &at.pod_out,
            &at.uplink_in,
            &at.uplink_out,
            &at.xdp,
        ] {
            assert_untouched(hook, &bytes);
        }
    }
}

fn odd_packets_of_ours_are_translated_exactly(rig: &Rig, at: &Hooks, family: Family) {
    let rng = &mut seeded();
    for _ in 0..ROUNDS {
        let plain = rig.pod_calls(&rig.web, protocol(rng), family);
        let sent = odd(rng, plain);
        let arrived = sent.with_destination(rig.backend(family));
        at.pod_in.translates(&sent, &arrived);
        at.pod_out.translates(&arrived.answer(), &sent.answer());

        if let Some((id, first)) = sent.fragment.clone() {
            let rest = |packet: &Packet| {
                packet.edit(|packet| packet.fragment = Some((id, first.end..sent.segment_length())))
            };
            at.pod_in.translates(&rest(&sent), &rest(&arrived));
        }
    }
}

/// A tagged frame is translated on its VLAN device.
fn tagged_frames_and_cut_headers_open_no_flow(rig: &Rig, at: &Hooks, family: Family) {
    let rng = &mut seeded();
    for _ in 0..ROUNDS {
        let plain = rig.outsider_calls(&rig.web, protocol(rng), family);
        let transport_header = plain.segment_length() - plain.payload.len();
        let packet = odd(rng, plain);
        let headers = Ethernet2Header::LEN + packet.header_length() + transport_header;
        let cut = &packet.bytes()[..rng.usize(shortest_frame(family)..headers)];
        for hook in [&at.uplink_in, &at.xdp] {
            assert_untouched(hook, cut);
            hook.ignores(&packet.edit(|packet| packet.vlan = Some(rng.u16(..))));
        }
    }
}

fn an_error_may_quote_anything(rig: &Rig, at: &Hooks, family: Family) {
    let rng = &mut seeded();
    for _ in 0..ROUNDS {
        let plain = rig.pod_calls(&rig.web, protocol(rng), family);
        let sent = odd(rng, plain);
        let arrived = sent.with_destination(rig.backend(family));
        let (kind, length) = (rng.choice(errors(family)).unwrap(), rng.usize(..64));
        let error = arrived.error(arrived.to.ip(), kind, length);
        at.pod_out.ignores(&error);

        at.pod_in.translates(&sent, &arrived);
        at.pod_out
            .ignores(&error.edit(|error| error.payload = noise(rng, 100)));
        // Half a checksum cannot be updated.
        let cuts_checksum = sent.transport != Transport::Udp && length == 17;
        if length < 8 {
            at.pod_out.ignores(&error);
        } else if !cuts_checksum {
            at.pod_out
                .translates(&error, &sent.error(sent.to.ip(), kind, length));
        }
    }
}

/// Twin flows, one with XDP in front of TC, must differ in nothing but their ports.
fn tc_and_xdp_agree(rig: &Rig, at: &Hooks, family: Family) {
    let through_xdp = |packet: &Packet| match at.xdp.run(packet) {
        passed @ Outcome {
            verdict: Verdict::Pass,
            ..
        } => {
            passed.expect(Verdict::Pass, packet);
            (at.uplink_in.run(packet), false)
        }
        Outcome {
            verdict: Verdict::Bounce,
            bytes,
        } => (
            Outcome {
                verdict: Verdict::Redirect,
                bytes,
            },
            true,
        ),
        other => (other, true),
    };
    let rng = &mut seeded();
    let mut finished_in_xdp = 0;
    for _ in 0..ROUNDS {
        let service = rng
            .choice([
                &rig.web,
                &rig.web,
                &rig.own,
                &rig.empty,
                &rig.elsewhere,
                &rig.wide.service,
                &rig.narrow.service,
            ])
            .unwrap();
        let plain = rig.outsider_calls(service, protocol(rng), family);
        let sent = odd(rng, plain).edit(|packet| packet.ttl = rng.choice([1, 2, 64, 255]).unwrap());
        let twin = sent.edit(|packet| packet.from.set_port(rig.fresh_port()));

        let (in_tc, (in_xdp, finished)) = (at.uplink_in.run(&sent), through_xdp(&twin));
        finished_in_xdp += usize::from(finished);
        assert_eq!(in_tc.verdict, in_xdp.verdict, "{sent:?}");
        if in_tc.verdict == Verdict::Drop || service.name() == rig.empty.name() {
            continue;
        }
        let (source, backend) = in_tc.addresses();
        let link = [rig.from_worker, rig.wide.from_backend][usize::from(service.name() == "wide")]
            .reversed();
        for (input, outcome) in [(&sent, &in_tc), (&twin, &in_xdp)] {
            let output = input
                .with_source((source.ip(), outcome.addresses().0.port()).into())
                .with_destination(backend);
            let is_direct = outcome.verdict == Verdict::Redirect;
            outcome.expect(
                in_tc.verdict,
                &if is_direct {
                    output.routed(link)
                } else {
                    output
                },
            );
        }
    }
    assert!(
        finished_in_xdp > ROUNDS / 20,
        "XDP finished only {finished_in_xdp} packets"
    );
}
