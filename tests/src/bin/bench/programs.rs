//! The programs of `lb-floor`, loaded, and the ways to run them.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use aya::maps::{Array, HashMap, ProgramArray};
use aya::programs::{
    ProgramFd, SchedClassifier, TcAttachType, TestRun, TestRunOptions, Xdp, XdpMode,
};
use aya::{Ebpf, Pod};
use bytemuck::Zeroable;

use crate::frames::{Device, Ends};
use crate::measure::median;
use crate::shared::{BLOCK, FRAME_V4, FloorFlow, FloorKey, Script, Sink};

const XDP_TX: u32 = 3;
const TCP: u32 = 6;

// SAFETY: it is `bytemuck::Pod`.
unsafe impl Pod for Script {}
// SAFETY: as above.
unsafe impl Pod for FloorFlow {}
// SAFETY: as above.
unsafe impl Pod for Sink {}

/// The flows that a timed run draws its packets from.
#[derive(Clone, Copy)]
pub enum Flows {
    Among { first: u32, count: u32 },
    NewFrom(u32),
}

/// Where a sink is attached.
#[derive(Clone, Copy)]
pub enum Hook {
    Xdp,
    Tc,
}

/// One copy of the programs and their maps, for one core. Its packets appear on one device, so it
/// must be run in that device's network namespace.
pub struct Programs {
    ebpf: Ebpf,
    device: Device,
}

impl Programs {
    pub fn load(object: &Path, device: Device) -> Self {
        let mut ebpf = Ebpf::load_file(object).expect("load lb-floor");
        for (name, program) in ebpf.programs_mut() {
            if let Ok(program) = <&mut Xdp>::try_from(program) {
                let loaded = program.load();
                loaded.unwrap_or_else(|error| panic!("cannot load {name}: {error}"));
            }
        }
        Self { ebpf, device }
    }

    pub fn floor(&self) -> ProgramFd {
        let floor = self.xdp("floor").fd().expect("loaded");
        floor.try_clone().expect("copy a descriptor")
    }

    /// Makes the floor send an IPv4 flow to a backend.
    pub fn teach_floor(&mut self, ends: Ends, backend: SocketAddr) {
        let ports = [ends.from.port().to_be(), ends.to.port().to_be()];
        let (old, new) = (last_word(ends.to), last_word(backend));
        let key = [last_word(ends.from), old, bytemuck::cast(ports), TCP];
        let port = backend.port().to_be();
        // A checksum is a sum modulo 0xffff, negated: it gains what the packet loses.
        let delta = |lost: i64| lost.rem_euclid(0xffff) as u16;
        let lost = i64::from(old) - i64::from(new);
        let flow = FloorFlow {
            address: new,
            port,
            ip_delta: delta(lost),
            tcp_delta: delta(lost + i64::from(ports[1]) - i64::from(port)),
            spare: 0,
        };
        let map = self.ebpf.map_mut("FLOWS").expect("a map of lb-floor");
        HashMap::<_, FloorKey, FloorFlow>::try_from(map)
            .and_then(|mut flows| flows.insert(key, flow, 0))
            .expect("add a flow to the floor");
    }

    /// Chooses the program that `relay` and `time` run.
    pub fn aim_at(&mut self, target: &ProgramFd) {
        ProgramArray::try_from(self.ebpf.map_mut("TARGET").expect("a map of lb-floor"))
            .and_then(|mut targets| targets.set(0, target, 0))
            .expect("set the target");
    }

    /// Runs the target on a frame. `None` unless it sends the frame back out.
    pub fn relay(&self, frame: &[u8]) -> Option<Ends> {
        self.bounce("relay", frame, 1)
    }

    /// Runs the target on so many blocks of packets and one packet more. Returns the nanoseconds
    /// a packet in the median block, and what became of the last packet.
    pub fn time(&mut self, frame: &[u8], flows: Flows, blocks: u32) -> (f64, Ends) {
        let (first_flow, flows) = match flows {
            Flows::Among { first, count } => (first, count),
            Flows::NewFrom(first) => (first, 0),
        };
        let script = Script {
            first_flow,
            flows,
            random: fastrand::u32(1..),
            ..script_for(frame)
        };
        self.put("SCRIPT", script);
        let is_v4 = frame.len() == FRAME_V4;
        let program = if is_v4 { "replay4" } else { "replay6" };
        let last = self.bounce(program, frame, blocks * BLOCK + 1);
        let last = last.expect("the last packet is forwarded");

        let stamp = |block| self.get::<u64>("STAMPS", block);
        let blocks = (0..blocks).map(|block| (stamp(block + 1) - stamp(block)) as f64);
        (median(blocks) / f64::from(BLOCK), last)
    }

    /// Counts what arrives at the device, which has this name.
    pub fn attach_sink(&mut self, device: &str, hook: Hook) {
        let mut attach = || match hook {
            Hook::Xdp => {
                let sink = self
                    .ebpf
                    .program_mut("sink_xdp")
                    .expect("a program of lb-floor");
                <&mut Xdp>::try_from(sink)?
                    .attach(device, XdpMode::Driver)
                    .map(drop)
            }
            Hook::Tc => {
                let sink = self
                    .ebpf
                    .program_mut("sink_tc")
                    .expect("a program of lb-floor");
                let sink = <&mut SchedClassifier>::try_from(sink)?;
                sink.load()?;
                sink.attach(device, TcAttachType::Ingress).map(drop)
            }
        };
        attach().expect("attach a sink");
    }

    /// Makes the device send whatever arrives at `inlet`, as XDP frames.
    pub fn attach_feed(&mut self, inlet: &str) {
        self.put("OUTLET", self.device.index);
        let feed = self
            .ebpf
            .program_mut("feed")
            .expect("a program of lb-floor");
        <&mut Xdp>::try_from(feed)
            .and_then(|feed| feed.attach(inlet, XdpMode::Driver))
            .expect("attach the feed");
    }

    /// Makes the sink count, from zero, the packets for `backend`.
    pub fn expect(&mut self, backend: SocketAddr) {
        let sink = Sink {
            address: last_word(backend),
            port: backend.port().to_be(),
            is_v6: backend.is_ipv6().into(),
            packets: 0,
        };
        self.put("SINK", sink);
    }

    pub fn delivered(&self) -> u64 {
        self.get::<Sink>("SINK", 0).packets
    }

    fn bounce(&self, program: &str, frame: &[u8], repeat: u32) -> Option<Ends> {
        let mut output = vec![0; frame.len()];
        let context = self.context(frame);
        let result = self.xdp(program).test_run(TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut output),
            ctx_in: Some(bytemuck::bytes_of(&context)),
            repeat,
            ..TestRunOptions::new()
        });
        let verdict = result.expect("a test run").return_value;
        (verdict == XDP_TX).then(|| Ends::of(&output))
    }

    /// `struct xdp_md`.
    fn context(&self, frame: &[u8]) -> [u32; 6] {
        [0, frame.len() as u32, 0, self.device.index, 0, 0]
    }

    fn xdp(&self, name: &str) -> &Xdp {
        let program = self.ebpf.program(name).expect("a program of lb-floor");
        program.try_into().expect("an XDP program")
    }

    fn get<T: Pod>(&self, map: &str, index: u32) -> T {
        Array::try_from(self.ebpf.map(map).expect("a map of lb-floor"))
            .and_then(|array| array.get(&index, 0))
            .expect("read an array")
    }

    fn put<T: Pod>(&mut self, map: &str, value: T) {
        Array::<_, T>::try_from(self.ebpf.map_mut(map).expect("a map of lb-floor"))
            .and_then(|mut array| array.set(0, value, 0))
            .expect("write an array");
    }
}

fn script_for(frame: &[u8]) -> Script {
    let mut script = Script::zeroed();
    bytemuck::bytes_of_mut(&mut script.frame)[..frame.len()].copy_from_slice(frame);
    script
}

/// The last four bytes of the address, as they lie in a packet.
fn last_word(address: SocketAddr) -> u32 {
    match address.ip() {
        IpAddr::V4(ip) => ip.to_bits().to_be(),
        IpAddr::V6(ip) => (ip.to_bits() as u32).to_be(),
    }
}
