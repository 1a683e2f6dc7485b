//! Whether the node encrypts by policy. That happens in the stack, before our egress programs and
//! out of reach of a packet that is sent on directly.

use rtnetlink::sys::protocols::NETLINK_XFRM;

use crate::netlink::{self, attributes};

// From linux/xfrm.h.
const GET_POLICY: u16 = 0x15;
/// The size of `struct xfrm_userpolicy_info`, and where its direction is.
const POLICY_SIZE: usize = 168;
const DIRECTION: usize = 160;
const OUT: u8 = 1;
const TEMPLATES: u16 = 5;
const MARK: u16 = 21;
const INTERFACE_ID: u16 = 31;

/// A policy with a mark or an interface's id belongs to a tunnel device, which is hooked like any.
pub fn has_policies() -> bool {
    let mut found = false;
    // A kernel without IPsec refuses the socket.
    let _ = netlink::dump(NETLINK_XFRM, GET_POLICY, &[], |policy| {
        let rest = policy.get(POLICY_SIZE..).unwrap_or_default();
        let has = |wanted| attributes(rest).any(|(kind, _)| kind == wanted);
        found |= policy.get(DIRECTION) == Some(&OUT)
            && has(TEMPLATES)
            && !(has(MARK) || has(INTERFACE_ID));
    });
    found
}
