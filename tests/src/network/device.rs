//! A host's network devices, as `ip` shows them.

use serde::Deserialize;

use crate::Host;

#[derive(Deserialize)]
pub struct Device {
    #[serde(rename = "ifname")]
    name: String,
    #[serde(rename = "ifindex")]
    pub index: u32,
    /// The MAC address, or nothing on a device that has none.
    #[serde(default)]
    pub address: String,
}

impl Device {
    #[track_caller]
    pub fn mac(&self) -> [u8; 6] {
        let octets = self.address.split(':');
        let octets = Vec::from_iter(octets.flat_map(|octet| u8::from_str_radix(octet, 16)));
        octets.try_into().expect("a MAC address")
    }
}

impl Host {
    #[track_caller]
    pub fn link(&self, name: &str) -> Device {
        let device = self.links().into_iter().find(|it| it.name == name);
        device.unwrap_or_else(|| panic!("{} has no {name}", self.name()))
    }

    fn links(&self) -> Vec<Device> {
        serde_json::from_str(&self.run("ip -json link")).expect("JSON from ip")
    }

    /// The kernel drops what a device sends while it adds a qdisc. So a test that may lose no packet
    /// calls this before its traffic starts, if an agent is to attach by clsact.
    pub fn add_clsact_qdiscs(&self) {
        for device in self.links() {
            self.run(&format!("tc qdisc add dev {} clsact", device.name));
        }
    }
}
