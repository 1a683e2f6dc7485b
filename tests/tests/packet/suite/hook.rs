//! Running one of the agent's programs on a packet, as if at a device.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use aya::maps::MapInfo;
use aya::programs::{ProgramInfo, SchedClassifier, TestRun, TestRunOptions, Xdp, loaded_programs};
use aya_obj::programs::XdpAttachType;
use etherparse::{LaxNetSlice, LaxSlicedPacket};
use nix::net::if_::if_nametoindex;

use super::wire::Packet;

/// What a program does with a packet, in TC's and XDP's terms alike.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// On to the next program and the stack.
    Pass,
    Drop,
    /// Out of a device, past the stack.
    Redirect,
    /// Out of the device that it came in by. Only XDP tells this apart.
    Bounce,
}

#[derive(Debug)]
pub struct Outcome {
    pub verdict: Verdict,
    pub bytes: Vec<u8>,
}

enum Program {
    Tc(SchedClassifier),
    Xdp(Xdp),
}

/// Usable only in the node's network namespace.
pub struct Hook {
    program: Program,
    ifindex: u32,
}

impl Hook {
    pub fn new(bpffs: &Path, name: &'static str, device: &str) -> Self {
        let info = find_program(bpffs, name);
        let program = if name == "lb_xdp" {
            Program::Xdp(
                Xdp::from_program_info(info, name.into(), XdpAttachType::Interface).unwrap(),
            )
        } else {
            Program::Tc(SchedClassifier::from_program_info(info, name.into()).unwrap())
        };
        Self {
            program,
            ifindex: if_nametoindex(device).unwrap(),
        }
    }

    /// Its verdict on a packet that it sends back out of its own device.
    pub fn turn_around(&self) -> Verdict {
        match self.program {
            Program::Tc(_) => Verdict::Redirect,
            Program::Xdp(_) => Verdict::Bounce,
        }
    }

    pub fn run(&self, packet: &Packet) -> Outcome {
        self.run_bytes(&packet.bytes())
    }

    pub fn run_bytes(&self, input: &[u8]) -> Outcome {
        let context = match self.program {
            // `struct __sk_buff`, as far as `ingress_ifindex` and `ifindex`.
            Program::Tc(_) => [&[0; 9][..], &[self.ifindex; 2]].concat(),
            // `struct xdp_md`.
            Program::Xdp(_) => vec![0, input.len() as u32, 0, self.ifindex, 0, 0],
        };
        let mut bytes = vec![0; 2 * input.len()];
        let options = TestRunOptions {
            data_in: Some(input),
            data_out: Some(&mut bytes),
            ctx_in: Some(bytemuck::cast_slice(&context)),
            ..TestRunOptions::new()
        };
        let result = match &self.program {
            Program::Tc(program) => program.test_run(options),
            Program::Xdp(program) => program.test_run(options),
        };
        let result = result.unwrap_or_else(|error| panic!("cannot run {input:02x?}: {error:?}"));
        bytes.truncate(result.data_size_out as usize);
        let verdict = match (&self.program, result.return_value.cast_signed()) {
            // `TC_ACT_OK` is missing on purpose: it would keep the CNI's programs from running.
            (Program::Tc(_), -1) | (Program::Xdp(_), 2) => Verdict::Pass,
            (Program::Tc(_), 2) | (Program::Xdp(_), 1) => Verdict::Drop,
            (Program::Tc(_), 7) | (Program::Xdp(_), 4) => Verdict::Redirect,
            (Program::Xdp(_), 3) => Verdict::Bounce,
            (_, code) => panic!("the verdict {code} for {input:02x?}"),
        };
        Outcome { verdict, bytes }
    }

    #[track_caller]
    pub fn translates(&self, input: &Packet, output: &Packet) {
        self.run(input).expect(Verdict::Pass, output);
    }

    #[track_caller]
    pub fn ignores(&self, packet: &Packet) {
        self.translates(packet, packet);
    }

    #[track_caller]
    pub fn drops(&self, packet: &Packet) {
        assert_eq!(self.run(packet).verdict, Verdict::Drop, "{packet:?}");
    }
}

impl Outcome {
    #[track_caller]
    pub fn expect(&self, verdict: Verdict, packet: &Packet) {
        let bytes = packet.bytes();
        assert!(
            self.verdict == verdict && self.bytes == bytes,
            "expected {packet:?}\n  {verdict:?} {bytes:02x?}\nbut got\n  {:?} {:02x?}",
            self.verdict,
            self.bytes
        );
    }

    /// Its source and destination, for what the programs are free to choose.
    pub fn addresses(&self) -> (SocketAddr, SocketAddr) {
        let packet = LaxSlicedPacket::from_ethernet(&self.bytes).unwrap();
        let ports = packet.ip_payload().unwrap().payload;
        let port = |at: usize| u16::from_be_bytes([ports[at], ports[at + 1]]);
        let (from, to): (IpAddr, IpAddr) = match &packet.net {
            Some(LaxNetSlice::Ipv4(ip)) => (
                ip.header().source_addr().into(),
                ip.header().destination_addr().into(),
            ),
            Some(LaxNetSlice::Ipv6(ip)) => (
                ip.header().source_addr().into(),
                ip.header().destination_addr().into(),
            ),
            other => panic!("{other:?} is not IP"),
        };
        ((from, port(0)).into(), (to, port(2)).into())
    }
}

/// The newest program of this name that uses the node's maps, however it is attached.
fn find_program(bpffs: &Path, name: &str) -> ProgramInfo {
    let state = MapInfo::from_pin(bpffs.join("lb_state")).unwrap().id();
    // Other labs' programs may vanish while they are listed.
    loaded_programs()
        .flatten()
        .filter(|program| program.name_as_str() == Some(name))
        .filter(|program| {
            program
                .map_ids()
                .is_ok_and(|ids| ids.is_some_and(|ids| ids.contains(&state)))
        })
        .max_by_key(ProgramInfo::id)
        .unwrap_or_else(|| panic!("{name} is not loaded"))
}
