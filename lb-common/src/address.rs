//! IP addresses as maps hold them.

use core::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

/// An address of either family. IPv4 is stored mapped, as `::ffff:a.b.c.d`.
#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Address {
    pub octets: [u8; 16],
}

/// A bare IPv4 address, which keeps the keys of IPv4 flows short.
#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, Eq, Pod, Zeroable)]
pub struct Ipv4 {
    pub octets: [u8; 4],
}

/// An address as packets of one family carry it: [`Ipv4`], or [`Address`] for IPv6.
pub trait Family: Pod + Eq {
    const IS_V6: bool;

    fn widen(&self) -> Address;
    fn narrow(address: &Address) -> Self;
    /// The sum of the address's 32-bit words, for checksums and hashes.
    fn word_sum(&self) -> u64;
}

const MAPPED_PREFIX: u32 = u32::from_ne_bytes([0, 0, 0xff, 0xff]);

impl Address {
    #[inline(always)]
    pub fn from_words(words: [u32; 4]) -> Self {
        bytemuck::cast(words)
    }

    /// The address in four words of network byte order.
    #[inline(always)]
    pub fn words(&self) -> &[u32; 4] {
        bytemuck::cast_ref(self)
    }

    #[inline(always)]
    pub fn is_v4(&self) -> bool {
        let [a, b, c, _] = *self.words();
        a | b | (c ^ MAPPED_PREFIX) == 0
    }

    /// All zeros, which is how a map says "none".
    #[inline(always)]
    pub fn is_zero(&self) -> bool {
        let [a, b, c, d] = *self.words();
        a | b | c | d == 0
    }

    /// Whether it can be one host's: it is not unspecified, multicast or broadcast.
    #[inline(always)]
    pub fn is_unicast(&self) -> bool {
        if self.is_v4() {
            !matches!(self.octets[12], 0 | 224..=239) && self.words()[3] != u32::MAX
        } else {
            self.octets[0] != 0xff && !self.is_zero()
        }
    }

    /// The unspecified address of the same family, which stands for "any address of the node".
    #[inline(always)]
    pub fn wildcard(&self) -> Self {
        Self::from_words([0, 0, if self.is_v4() { MAPPED_PREFIX } else { 0 }, 0])
    }

    /// The loopback address of the same family.
    #[inline(always)]
    pub fn loopback(&self) -> Self {
        if self.is_v4() {
            Ipv4 {
                octets: [127, 0, 0, 1],
            }
            .widen()
        } else {
            Self::from_words([0, 0, 0, 1u32.to_be()])
        }
    }

    #[inline(always)]
    pub fn is_within(&self, network: &Self, mask: &Self) -> bool {
        let (address, network, mask) = (self.words(), network.words(), mask.words());
        let outside = |i: usize| (address[i] ^ network[i]) & mask[i];
        outside(0) | outside(1) | outside(2) | outside(3) == 0
    }
}

// Equality goes by words: the derived form calls `memcmp`, a byte-wise loop in BPF.
impl PartialEq for Address {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.is_within(other, &Self::from_words([u32::MAX; 4]))
    }
}

impl PartialEq for Ipv4 {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.word_sum() == other.word_sum()
    }
}

impl core::hash::Hash for Address {
    fn hash<H: core::hash::Hasher>(&self, state: &mut H) {
        state.write(&self.octets);
    }
}

impl Family for Address {
    const IS_V6: bool = true;

    #[inline(always)]
    fn widen(&self) -> Address {
        *self
    }

    #[inline(always)]
    fn narrow(address: &Address) -> Self {
        *address
    }

    #[inline(always)]
    fn word_sum(&self) -> u64 {
        let [a, b, c, d] = *self.words();
        u64::from(a) + u64::from(b) + u64::from(c) + u64::from(d)
    }
}

impl Family for Ipv4 {
    const IS_V6: bool = false;

    #[inline(always)]
    fn widen(&self) -> Address {
        Address::from_words([0, 0, MAPPED_PREFIX, bytemuck::cast(*self)])
    }

    #[inline(always)]
    fn narrow(address: &Address) -> Self {
        bytemuck::cast(address.words()[3])
    }

    #[inline(always)]
    fn word_sum(&self) -> u64 {
        u64::from(bytemuck::cast::<Self, u32>(*self))
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let octets = match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        };
        Self { octets }
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        Ipv6Addr::from(address.octets).to_canonical()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> Address {
        text.parse::<IpAddr>().unwrap().into()
    }

    #[test]
    fn wildcard_and_loopback_keep_the_family() {
        assert_eq!(address("10.0.0.1").wildcard(), address("0.0.0.0"));
        assert_eq!(address("10.0.0.1").loopback(), address("127.0.0.1"));
        assert_eq!(address("fd00::1").wildcard(), address("::"));
        assert_eq!(address("fd00::1").loopback(), address("::1"));
    }

    #[test]
    fn an_ipv4_address_survives_narrowing() {
        let wide = address("192.0.2.7");
        assert_eq!(Ipv4::narrow(&wide).octets, [192, 0, 2, 7]);
        assert_eq!(Ipv4::narrow(&wide).widen(), wide);
    }
}
