//! Whether the kernel has finished setting up a host's devices and addresses.
//!
//! `ip` returns before that. Even without duplicate detection, an IPv6 address stays tentative until
//! a worker of the kernel's has run, and a device that has just got its carrier sends nothing until
//! another has. The address gets its local route last.

use std::fs;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;

use crate::{Host, SETTLE, eventually};

impl Host {
    /// Waits until every address on a device that has a carrier is usable.
    pub(crate) fn wait_for_addresses(&self) {
        let what = format!("the addresses of {} are usable", self.name());
        eventually(&what, SETTLE, || self.check_addresses());
    }

    fn check_addresses(&self) -> Result<(), String> {
        let (addresses, routes) = self.enter(|| {
            let addresses = Vec::from_iter(getifaddrs().expect("list the addresses"));
            let routes = fs::read_to_string("/proc/thread-self/net/ipv6_route");
            (addresses, routes.expect("list the IPv6 routes"))
        });
        for entry in addresses {
            let address = (entry.address).and_then(|it| Some(it.as_sockaddr_in6()?.ip()));
            if let Some(address) = address
                && entry.flags.contains(InterfaceFlags::IFF_LOWER_UP)
            {
                let (destination, device) =
                    (format!("{:032x}", address.to_bits()), entry.interface_name);
                let mut routes = routes.lines();
                if !routes.any(|route| is_local_route(route, &destination, &device)) {
                    return Err(format!("{address} on {device}"));
                }
            }
        }
        Ok(())
    }
}

/// Takes a line of `ipv6_route`, which starts with the destination and ends with flags and device.
fn is_local_route(route: &str, destination: &str, device: &str) -> bool {
    let mut fields = route.split_whitespace();
    fields.next() == Some(destination)
        && fields.next_back() == Some(device)
        && (fields.next_back())
            .and_then(|flags| u32::from_str_radix(flags, 16).ok())
            .is_some_and(|flags| flags & libc::RTF_LOCAL != 0)
}
