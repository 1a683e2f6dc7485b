//! Keeping our programs on the devices that should have them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use aya::Ebpf;
use aya_obj::generated::{
    BPF_F_BEFORE, XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE,
    bpf_attach_type::{BPF_TCX_EGRESS, BPF_TCX_INGRESS, BPF_XDP},
};
use rtnetlink::Handle;

use super::{
    InterfaceStatus, TcStatus, XdpStatus, bandwidth, clsact,
    roles::{Device, Framing},
    topology,
};
use crate::{
    datapath::{
        Repairs,
        link::{self, Hook, Link},
        load::{load_program, program_fd},
        options::{Options, TcAttach, XdpMode},
        pins::Pins,
        sys,
    },
    source::printable,
};

/// Between attempts on a device that refused.
const RETRY_GAP: Duration = Duration::from_secs(5);
/// How long a new pod's link is left to the CNI, where that may add an ingress qdisc.
const CNI_GRACE: Duration = Duration::from_secs(2);

pub struct Attacher {
    ebpf: Ebpf,
    pins: Pins,
    netlink: Handle,
    prefers_tcx: bool,
    attached: BTreeMap<u32, Attachment>,
    /// Devices that are left to the CNI for now, and since when.
    waiting: BTreeMap<u32, (Device, Instant)>,
    /// Devices on which something has changed a filter or a qdisc.
    suspects: BTreeSet<u32>,
}

struct Attachment {
    device: Device,
    uses_tcx: bool,
    /// Egress, then ingress. Empty under clsact.
    tc: Result<Vec<Link>, String>,
    xdp: Result<Option<Link>, String>,
    tried_at: Instant,
}

/// Egress first: it must be ready for the replies before ingress opens a flow.
fn tc_programs(device: &Device) -> [&'static str; 2] {
    match device.framing {
        Framing::Ethernet => ["lb_egress", "lb_ingress"],
        Framing::UnderMacvlan => ["lb_egress_mv", "lb_ingress_mv"],
        Framing::Xfrm => ["lb_egress_l3", "lb_ingress"],
        Framing::None => ["lb_egress_l3", "lb_ingress_l3"],
    }
}

/// A kernel with TCX gets as far as missing the device; one without rejects the request.
pub fn has_tcx(ebpf: &Ebpf) -> Result<bool> {
    let attempt = sys::create_link(
        program_fd(ebpf, "lb_egress")?,
        i32::MAX as u32,
        BPF_TCX_EGRESS,
        0,
    );
    Ok(attempt.is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV)))
}

impl Attacher {
    pub fn new(ebpf: Ebpf, pins: Pins, options: &Options, netlink: Handle) -> Result<Self> {
        let prefers_tcx = has_tcx(&ebpf)? && options.tc_attach == TcAttach::Auto;
        Ok(Self {
            ebpf,
            pins,
            netlink,
            prefers_tcx,
            attached: BTreeMap::new(),
            waiting: BTreeMap::new(),
            suspects: BTreeSet::new(),
        })
    }

    /// Whether this agent or an earlier one has attached to the device.
    pub fn has(&self, index: u32) -> bool {
        self.attached.contains_key(&index)
            || self.has_tcx_pin(index)
            || clsact::is_marked(index, &self.pins)
    }

    fn has_tcx_pin(&self, index: u32) -> bool {
        self.pins
            .has(&format!("{}egress_{index}", link::PIN_PREFIX))
    }

    /// A device stays as an earlier agent attached it. No change between TCX and clsact is atomic,
    /// and a packet that met both, or neither, would break its connection.
    async fn chooses_tcx(&self, index: u32) -> bool {
        if clsact::is_marked(index, &self.pins) && clsact::is_intact(index, &self.netlink).await {
            return false;
        }
        self.has_tcx_pin(index) || self.prefers_tcx
    }

    pub fn has_tc(&self, index: u32) -> bool {
        self.attached
            .get(&index)
            .is_some_and(|attachment| attachment.tc.is_ok())
    }

    pub fn has_xdp(&self, index: u32) -> bool {
        self.attached
            .get(&index)
            .is_some_and(|attachment| matches!(attachment.xdp, Ok(Some(_))))
    }

    pub fn suspect(&mut self, devices: BTreeSet<u32>) {
        self.suspects.extend(devices);
    }

    pub async fn apply(&mut self, devices: &BTreeMap<u32, Device>) {
        self.waiting.retain(|index, _| devices.contains_key(index));
        let gone: Vec<_> = self
            .attached
            .extract_if(.., |index, _| !devices.contains_key(index))
            .collect();
        for (&index, device) in devices {
            if self
                .attached
                .get(&index)
                .is_none_or(|attachment| attachment.device != *device)
            {
                self.attach(index, device.clone()).await;
            }
        }
        for (index, attachment) in gone {
            let mut links = attachment
                .tc
                .iter()
                .flatten()
                .chain(attachment.xdp.iter().flatten());
            let result = links.try_for_each(|link| link::remove(link.pin(), &self.pins));
            if let Err(error) = result.and(clsact::detach(index, &self.netlink, &self.pins).await) {
                tracing::warn!(
                    "cannot detach from {}: {error:#}",
                    printable(&attachment.device.name)
                );
            }
        }
    }

    /// Makes whichever of the device's attachments are missing or have failed.
    async fn attach(&mut self, index: u32, device: Device) {
        let old = self.attached.remove(&index);
        let old_problem = old.as_ref().and_then(Attachment::problem);
        let uses_tcx = match &old {
            Some(old) => old.uses_tcx,
            None => self.chooses_tcx(index).await,
        };
        if old.is_none() && !uses_tcx && self.leaves_to_cni(index, &device).await {
            return;
        }
        let (tc, xdp) = match old {
            Some(old) => (
                old.tc.ok().filter(|_| old.device.framing == device.framing),
                old.xdp.ok().filter(|_| old.device.xdp == device.xdp),
            ),
            None => (None, None),
        };
        let tc = match tc {
            Some(links) => Ok(links),
            None => self.attach_tc(index, &device, uses_tcx).await,
        };
        let attachment = Attachment {
            tc: tc.map_err(|error| format!("{error:#}")),
            xdp: xdp
                .map_or_else(|| self.attach_xdp(index, &device), Ok)
                .map_err(|error| format!("{error:#}")),
            device,
            uses_tcx,
            tried_at: Instant::now(),
        };
        // A pod's device may be gone before we get to it, and its removal is then on its way.
        let exists = topology::name_of(index).is_some();
        match attachment.problem() {
            Some(problem) if exists && old_problem.as_ref() != Some(&problem) => {
                tracing::warn!("{}: {problem}", printable(&attachment.device.name))
            }
            _ => tracing::debug!(
                role = %attachment.device.role(),
                "attached to {}",
                printable(&attachment.device.name)
            ),
        }
        self.attached.insert(index, attachment);
    }

    async fn leaves_to_cni(&mut self, index: u32, device: &Device) -> bool {
        let since = (self.waiting.remove(&index)).map_or_else(Instant::now, |(_, since)| since);
        let waits = device.may_get_shaped
            && since.elapsed() < CNI_GRACE
            && !clsact::is_marked(index, &self.pins)
            && bandwidth::shaper(index, &self.netlink).await.is_none();
        if waits {
            self.waiting.insert(index, (device.clone(), since));
        }
        waits
    }

    async fn attach_tc(
        &mut self,
        index: u32,
        device: &Device,
        uses_tcx: bool,
    ) -> Result<Vec<Link>> {
        let programs = tc_programs(device);
        for name in programs {
            load_program(
                name,
                self.ebpf
                    .program_mut(name)
                    .with_context(|| format!("there is no program {name}"))?,
            )?;
        }
        if !uses_tcx {
            return clsact::attach(index, &mut self.ebpf, programs, &self.netlink, &self.pins)
                .await
                .map(|()| Vec::new());
        }
        let hooks = [("egress", BPF_TCX_EGRESS), ("ingress", BPF_TCX_INGRESS)]
            .into_iter()
            .zip(programs);
        hooks
            .map(|((side, kind), program)| {
                // "Before" nothing in particular means first, ahead of the CNI's own programs.
                let hook = Hook {
                    name: format!("{side}_{index}"),
                    kind,
                    target: index,
                    target_id: index,
                    flags: BPF_F_BEFORE,
                };
                Link::establish(hook, program_fd(&self.ebpf, program)?, &self.pins)
            })
            .collect()
    }

    fn attach_xdp(&self, index: u32, device: &Device) -> Result<Option<Link>> {
        let mut chosen = None;
        // A link cannot change its mode, so each mode has its own pin.
        for (mode, name, flags) in [
            (XdpMode::Native, "xdp", XDP_FLAGS_DRV_MODE),
            (XdpMode::Generic, "xdpgeneric", XDP_FLAGS_SKB_MODE),
        ] {
            let hook = Hook {
                name: format!("{name}_{index}"),
                kind: BPF_XDP,
                target: index,
                target_id: index,
                flags,
            };
            if mode == device.xdp {
                chosen = Some(hook);
            } else {
                link::remove(&format!("{}{}", link::PIN_PREFIX, hook.name), &self.pins)?;
            }
        }
        let Some(hook) = chosen else { return Ok(None) };
        ensure!(
            device.interface.direct != 0,
            "it is a tunnel or a bridge's port, which nothing is forwarded directly from"
        );
        Link::establish(hook, program_fd(&self.ebpf, "lb_xdp")?, &self.pins)
            .map(Some)
            .map_err(|error| {
                match error
                    .downcast_ref::<std::io::Error>()
                    .and_then(std::io::Error::raw_os_error)
                {
                    Some(libc::EBUSY | libc::EEXIST) => anyhow!("another XDP program is attached"),
                    Some(libc::EOPNOTSUPP) => anyhow!(
                        "its driver has no XDP, or none at this MTU; --xdp generic works with any"
                    ),
                    Some(libc::ERANGE | libc::EINVAL) => {
                        anyhow!("its driver refuses ({error}), as most do with a jumbo MTU")
                    }
                    _ => error,
                }
            })
    }

    /// Removes the links and filters that an earlier agent left on devices that need none now.
    pub async fn sweep(&self) -> Result<()> {
        let links = self.attached.values().flat_map(|attachment| {
            attachment
                .tc
                .iter()
                .flatten()
                .chain(attachment.xdp.iter().flatten())
        });
        let in_use: BTreeSet<_> = links.map(Link::pin).collect();
        for name in self.pins.names()? {
            let Some(index) = name
                .rsplit_once('_')
                .and_then(|(_, index)| index.parse().ok())
            else {
                continue;
            };
            if name.starts_with(link::PIN_PREFIX) && !in_use.contains(name.as_str()) {
                link::remove(&name, &self.pins)?;
            } else if self.attached.get(&index).is_none_or(|ours| ours.uses_tcx) {
                clsact::detach(index, &self.netlink, &self.pins).await?;
            }
        }
        Ok(())
    }

    pub fn warn_of_kept_attachments(&self) {
        let is_kept = |attachment: &&Attachment| attachment.uses_tcx != self.prefers_tcx;
        let devices = self.attached.values().filter(is_kept).count();
        if devices > 0 {
            tracing::warn!(
                devices,
                "--tc-attach has changed; devices that were attached before stay as they are until a reboot or `lb-agent cleanup`"
            );
        }
    }

    pub async fn audit(&mut self) -> Repairs {
        let mut repairs = Repairs::default();
        let waiting = self.waiting.iter();
        let mut broken =
            Vec::from_iter(waiting.map(|(&index, (device, _))| (index, device.clone())));
        let suspects = std::mem::take(&mut self.suspects);
        for (&index, attachment) in &mut self.attached {
            let [egress, ingress] = tc_programs(&attachment.device);
            let tc = attachment.tc.iter_mut().flatten().zip([egress, ingress]);
            for (link, program) in tc.chain(attachment.xdp.iter_mut().flatten().zip(["lb_xdp"])) {
                match program_fd(&self.ebpf, program)
                    .and_then(|program| link.audit(program, &self.pins))
                {
                    Ok(repaired) => repairs = repairs + repaired,
                    // Most likely the device has just gone.
                    Err(error) => tracing::debug!("cannot repair {}: {error:#}", link.pin()),
                }
            }
            let uses_clsact = !attachment.uses_tcx && attachment.tc.is_ok();
            let lost_filter = uses_clsact
                && suspects.contains(&index)
                && !clsact::is_first(index, &self.netlink).await;
            if lost_filter || (uses_clsact && !clsact::is_marked(index, &self.pins)) {
                attachment.tc = Err("its filters were removed or overtaken".to_owned());
                repairs = repairs
                    + Repairs {
                        links: lost_filter.into(),
                        pins: (!lost_filter).into(),
                        entries: 0,
                    };
                broken.push((index, attachment.device.clone()));
            } else if attachment.problem().is_some() && attachment.tried_at.elapsed() >= RETRY_GAP {
                broken.push((index, attachment.device.clone()));
            }
        }
        for (index, device) in broken {
            self.attach(index, device).await;
        }
        repairs
    }

    pub fn status(&self) -> Vec<InterfaceStatus> {
        let status = |(&index, attachment): (&u32, &Attachment)| InterfaceStatus {
            name: printable(&attachment.device.name),
            index,
            role: attachment.device.role(),
            tc: match attachment.tc {
                Ok(_) if attachment.uses_tcx => TcStatus::Tcx,
                Ok(_) => TcStatus::Clsact,
                Err(_) => TcStatus::Failed,
            },
            xdp: match (&attachment.xdp, attachment.device.xdp) {
                (Err(_), _) => XdpStatus::Failed,
                (_, XdpMode::Off) => XdpStatus::Off,
                (_, XdpMode::Native) => XdpStatus::Native,
                (_, XdpMode::Generic) => XdpStatus::Generic,
            },
            problem: attachment.problem(),
        };
        self.attached.iter().map(status).collect()
    }
}

impl Attachment {
    fn problem(&self) -> Option<String> {
        match (&self.tc, &self.xdp) {
            (Err(error), _) => Some(format!(
                "cannot attach to TC, so Services do not work through it: {error}"
            )),
            (_, Err(error)) => Some(format!("XDP is not attached, so TC serves: {error}")),
            _ => None,
        }
    }
}
