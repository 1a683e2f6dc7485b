//! SCTP: its packets in the terms of TCP's life cycle, and the arithmetic of its checksum.
//!
//! Each end picks a *verification tag* in the handshake, which the other puts on all its packets.
//! The tags play the part of TCP's initial sequence numbers.

use crate::{
    lifecycle::{Event, FlowState},
    tcp::{ACK, RST, SYN},
};

pub const INIT: u8 = 1;
pub const INIT_ACK: u8 = 2;
pub const ABORT: u8 = 6;
pub const SHUTDOWN_COMPLETE: u8 = 14;
/// On the two chunks that end an association: the packet has its sender's tag, not its receiver's.
pub const REFLECTED: u8 = 1;

/// The TCP flags that stand for a packet's first chunk.
#[inline(always)]
pub const fn flags(chunk: u8) -> u8 {
    match chunk {
        INIT => SYN,
        INIT_ACK => SYN | ACK,
        ABORT | SHUTDOWN_COMPLETE => RST | ACK,
        _ => ACK,
    }
}

/// The event for a packet with the tag `tag`. `initiate_tag` counts only in a handshake.
#[inline(always)]
pub fn event(state: &FlowState, is_reply: bool, flags: u8, tag: u32, initiate_tag: u32) -> Event {
    let (sender, receiver) = if is_reply {
        (state.server.isn, state.client.isn)
    } else {
        (state.client.isn, state.server.isn)
    };
    let is_genuine = tag == receiver || tag == sender;
    Event {
        is_reply,
        flags,
        has_payload: false,
        sequence: match (flags & SYN != 0, is_genuine) {
            (true, _) => initiate_tag,
            (false, true) => sender.wrapping_add(1),
            (false, false) => !sender ^ 1 << 30,
        },
        // A stranger's tag must not become what the flow expects from now on.
        acknowledgement: if is_genuine || flags & (SYN | RST) != 0 {
            tag.wrapping_add(1)
        } else {
            receiver.wrapping_add(1)
        },
    }
}

/// CRC-32C works on polynomials with their lowest term in the highest bit.
const POLYNOMIAL: u32 = 0x82f6_3b78;
const ONE: u32 = 1 << 31;
const ONE_BYTE: u32 = ONE >> 8;

/// Has no branch, so that the verifier follows one path through it.
#[inline(never)]
const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let (mut product, mut bit) = (0, 0);
    while bit < 32 {
        product ^= b & (a.cast_signed() >> 31).cast_unsigned();
        b = (b >> 1) ^ ((b & 1) * POLYNOMIAL);
        (a, bit) = (a << 1, bit + 1);
    }
    product
}

const fn powers(base: u32) -> [u32; 256] {
    let (mut powers, mut exponent) = ([ONE; 256], 1);
    while exponent < powers.len() {
        powers[exponent] = multiply(powers[exponent - 1], base);
        exponent += 1;
    }
    powers
}

/// What moves a CRC past so many bytes, and past so many times 256 bytes.
static BYTES: [u32; 256] = powers(ONE_BYTE);
static BLOCKS: [u32; 256] = powers(multiply(powers(ONE_BYTE)[255], ONE_BYTE));

/// What one word adds to the checksum, if `distance` bytes lie from its start to the packet's end.
///
/// A CRC is linear. So when a word changes, the checksum changes by this of the bits that flipped.
/// Words and checksums are little-endian.
#[inline(always)]
pub fn contribution(word: u32, distance: u16) -> u32 {
    let [low, high] = distance.to_le_bytes();
    multiply(
        multiply(word, BYTES[usize::from(low)]),
        BLOCKS[usize::from(high)],
    )
}

/// The checksum of a packet that has only these words. Its checksum field must be zero.
#[inline(always)]
pub fn checksum(words: &[u32; 4]) -> u32 {
    const ONE_WORD: u32 = POLYNOMIAL;
    !(words.iter()).fold(!0, |crc, word| multiply(crc ^ word, ONE_WORD))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Ticks,
        lifecycle::{Action, step},
    };

    /// As RFC 9260 defines it, bit by bit.
    fn crc(bytes: &[u8]) -> u32 {
        let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * POLYNOMIAL);
        let add = |crc, byte: &u8| (0..8).fold(crc ^ u32::from(*byte), shift);
        !bytes.iter().fold(!0, add)
    }

    #[test]
    fn checksums_agree_with_the_definition() {
        assert_eq!(crc(b"123456789"), 0xe306_9283);
        let mut rng = fastrand::Rng::with_seed(1);
        let words = [rng.u32(..), rng.u32(..), 0, rng.u32(..)];
        assert_eq!(checksum(&words), crc(bytemuck::bytes_of(&words)));

        for length in [16, 255, 256, 257, 1480, u16::MAX] {
            let mut packet = Vec::from_iter((0..length).map(|_| rng.u8(..)));
            let (before, flipped) = (crc(&packet), rng.u32(..));
            (0..4).for_each(|i| packet[i] ^= flipped.to_le_bytes()[i]);
            assert_eq!(before ^ contribution(flipped, length), crc(&packet));
        }
    }

    #[test]
    fn only_a_packet_with_one_of_its_tags_ends_an_association() {
        const DATA: u8 = 0;
        let (client, server, now) = (0x1234_5678, 0x9abc_def0, Ticks::from_nanos(1 << 30));
        let see = |state, is_reply, chunk, tag| {
            step(
                state,
                &event(&state, is_reply, flags(chunk), tag, server),
                now,
            )
        };
        let opening = FlowState::open(true, client, now);
        assert_eq!(see(opening, true, ABORT, client).1, Action::Refused);
        let (answered, action) = see(opening, true, INIT_ACK, client);
        assert_eq!(action, Action::Answered);
        let (mut open, _) = see(answered, false, DATA, server);
        assert!(open.status.is_established());

        for is_reply in [false, true] {
            for chunk in [DATA, ABORT] {
                (open, _) = see(open, is_reply, chunk, 7);
                assert!(open.status.is_established());
            }
        }
        for (is_reply, tag) in [
            (false, client),
            (false, server),
            (true, client),
            (true, server),
        ] {
            let (closed, _) = see(open, is_reply, SHUTDOWN_COMPLETE, tag);
            assert!(closed.status.is_finished());
        }
    }
}
