//! Pinned links: attachments that outlive the agent and take a new program in place.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::Result;
use aya_obj::generated::bpf_attach_type;

use super::{
    Repairs,
    pins::Pins,
    sys::{self, LinkInfo},
};

pub const PIN_PREFIX: &str = "link_";

/// Where a program is to run.
pub struct Hook {
    /// The pin's name, after [`PIN_PREFIX`].
    pub name: String,
    pub kind: bpf_attach_type,
    /// An ifindex, or a cgroup's descriptor.
    pub target: u32,
    /// What the kernel reports as the link's target: the ifindex, or the cgroup's id.
    pub target_id: u32,
    pub flags: u32,
}

pub struct Link {
    hook: Hook,
    pin: String,
    /// Held open, so that removing the pin does not detach the program.
    fd: OwnedFd,
    attached_as: LinkInfo,
}

impl Link {
    /// Takes over the pinned link if it is still attached to the same target, or else makes one.
    pub fn establish(hook: Hook, program: BorrowedFd, pins: &Pins) -> Result<Self> {
        let pin = format!("{PIN_PREFIX}{}", hook.name);
        let pinned = pins.open(&pin)?.filter(|link| {
            sys::info::<LinkInfo>(link.as_fd()).is_ok_and(|info| info.target == hook.target_id)
                && sys::update_link(link.as_fd(), program).is_ok()
        });
        let fd = match pinned {
            Some(fd) => fd,
            None => create(&hook, program, &pin, pins)?,
        };
        Ok(Self {
            attached_as: sys::info(fd.as_fd())?,
            hook,
            pin,
            fd,
        })
    }

    pub fn pin(&self) -> &str {
        &self.pin
    }

    /// Puts back the attachment, the program and the pin, as needed.
    pub fn audit(&mut self, program: BorrowedFd, pins: &Pins) -> Result<Repairs> {
        let info: LinkInfo = sys::info(self.fd.as_fd())?;
        if info == self.attached_as {
            return Ok(Repairs {
                pins: pins.restore(&self.pin, self.fd.as_fd())?,
                ..Repairs::default()
            });
        }
        if info.target == self.hook.target_id {
            sys::update_link(self.fd.as_fd(), program)?;
        } else {
            self.fd = create(&self.hook, program, &self.pin, pins)?;
        }
        self.attached_as = sys::info(self.fd.as_fd())?;
        Ok(Repairs {
            links: 1,
            ..Repairs::default()
        })
    }
}

fn create(hook: &Hook, program: BorrowedFd, pin: &str, pins: &Pins) -> Result<OwnedFd> {
    let fd = sys::create_link(program, hook.target, hook.kind, hook.flags)?;
    pins.put(pin, fd.as_fd())?;
    Ok(fd)
}

/// Detaches a pinned link and removes its pin. Unpinning alone would detach it only some time later.
pub fn remove(pin: &str, pins: &Pins) -> Result<()> {
    if let Some(link) = pins.open(pin)? {
        // It fails for a link that is detached already.
        let _ = sys::detach_link(link.as_fd());
    }
    pins.remove(pin)
}
