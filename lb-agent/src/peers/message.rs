//! The datagrams between agents: a version, a [`Message`] in postcard's encoding, and an
//! HMAC-SHA256 over both and the addresses of the sender and of the receiver.

use std::{fs, net::IpAddr, path::Path};

use anyhow::{Context, Result, ensure};
use lb_common::{Address, Inquiry, L4Address, Ports, Tuple};
use ring::hmac;
use serde::{Deserialize, Serialize};

use super::Mac;
use crate::{announce::Offer, model::NodeName};

/// The smallest MTU of IPv6, less its header and UDP's.
pub const MAX_DATAGRAM: usize = 1232;
/// So many fit one datagram, beside the longest name.
pub const MAX_QUESTIONS: usize = 16;
const VERSION: u8 = 1;
const TAG: usize = 32;
const MIN_KEY: usize = 16;
const MAX_NAME: usize = 253;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub sender: NodeName,
    /// Random, and new each time that an agent starts.
    pub session: u64,
    /// It grows with each message of a session.
    pub sequence: u64,
    pub body: Body,
}

/// New kinds go at the end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// Broadcast every second, with the digest of the sender's own backends.
    Hello {
        offer: Offer,
        backends: u64,
    },
    /// Asks for an introduction, which then cannot be an old one replayed.
    Challenge {
        nonce: u64,
    },
    Introduction {
        nonce: u64,
        mac: Mac,
        offer: Offer,
    },
    /// The sender's programs know the receiver's MAC address, and will own what it hands over.
    Welcome {
        session: u64,
    },
    Ask {
        batch: u64,
        questions: Vec<Question>,
    },
    /// For each question, the flow's backend if the sender owns it.
    Answer {
        session: u64,
        batch: u64,
        backends: Vec<Option<([u8; 16], u16)>>,
    },
}

/// A flow, with the numbers of one of its segments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    addresses: [[u8; 16]; 2],
    ports: [u16; 2],
    numbers: [u32; 2],
    protocol: u8,
    tcp_flags: u8,
}

impl From<&Inquiry> for Question {
    fn from(inquiry: &Inquiry) -> Self {
        let tuple = &inquiry.tuple;
        Self {
            addresses: [tuple.source.octets, tuple.destination.octets],
            ports: [tuple.ports.source, tuple.ports.destination],
            numbers: [inquiry.sequence, inquiry.acknowledgement],
            protocol: inquiry.protocol,
            tcp_flags: inquiry.tcp_flags,
        }
    }
}

impl From<&Question> for Inquiry {
    fn from(question: &Question) -> Self {
        let [source, destination] = question.addresses.map(|octets| Address { octets });
        let ports = Ports {
            source: question.ports[0],
            destination: question.ports[1],
        };
        Self {
            tuple: Tuple {
                source,
                destination,
                ports,
            },
            sequence: question.numbers[0],
            acknowledgement: question.numbers[1],
            protocol: question.protocol,
            tcp_flags: question.tcp_flags,
            ..bytemuck::Zeroable::zeroed()
        }
    }
}

pub fn claim(backend: L4Address) -> ([u8; 16], u16) {
    (backend.address.octets, backend.port)
}

/// Why a datagram was ignored.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::EnumIter,
)]
#[strum(serialize_all = "snake_case")]
pub enum Rejection {
    Malformed,
    /// It was made with another key, or for other addresses.
    Unsigned,
    Replayed,
    /// There is no key, and its address is not known as that of the Node it names.
    UnknownNode,
}

/// Who sends a datagram, and to whom. `None` is everybody.
#[derive(Clone, Copy)]
pub struct Ends {
    pub from: IpAddr,
    pub to: Option<IpAddr>,
}

pub struct Key {
    hmac: hmac::Key,
    pub is_secret: bool,
}

impl Key {
    /// Without a file, the key is one that everybody has.
    pub fn read(file: Option<&Path>) -> Result<Self> {
        let Some(file) = file else {
            return Ok(Self::new(b"", false));
        };
        let shown = file.display();
        let bytes =
            fs::read(file).with_context(|| format!("cannot read --peer-key-file {shown}"))?;
        ensure!(
            bytes.len() >= MIN_KEY,
            "--peer-key-file {shown} has {} bytes, and needs at least {MIN_KEY}",
            bytes.len()
        );
        Ok(Self::new(&bytes, true))
    }

    fn new(bytes: &[u8], is_secret: bool) -> Self {
        let hmac = hmac::Key::new(hmac::HMAC_SHA256, bytes);
        Self { hmac, is_secret }
    }

    pub fn seal(&self, message: &Message, ends: Ends) -> Vec<u8> {
        let payload = postcard::to_extend(message, vec![VERSION]);
        self.sign(payload.expect("a message can be encoded"), ends)
    }

    fn sign(&self, mut payload: Vec<u8>, ends: Ends) -> Vec<u8> {
        let tag = hmac::sign(&self.hmac, &signed_bytes(&payload, ends));
        payload.extend(tag.as_ref());
        payload
    }

    /// Nothing is parsed before its signature has been checked.
    pub fn open(&self, datagram: &[u8], ends: Ends) -> Result<Message, Rejection> {
        let Some((payload @ [VERSION, encoded @ ..], tag)) = datagram.split_last_chunk::<TAG>()
        else {
            return Err(Rejection::Malformed);
        };
        hmac::verify(&self.hmac, &signed_bytes(payload, ends), tag).or(Err(Rejection::Unsigned))?;
        let message = postcard::from_bytes(encoded).ok().filter(is_sound);
        message.ok_or(Rejection::Malformed)
    }
}

fn signed_bytes(payload: &[u8], ends: Ends) -> Vec<u8> {
    let to = ends.to.map_or([0xff; 16], |to| Address::from(to).octets);
    [&Address::from(ends.from).octets, &to, payload].concat()
}

/// The name goes into logs and into a request to the apiserver.
fn is_sound(message: &Message) -> bool {
    let name = message.sender.as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-._".contains(byte);
    let has_sound_body = match &message.body {
        Body::Ask { questions, .. } => questions.len() <= MAX_QUESTIONS,
        Body::Introduction { mac, .. } => *mac != Mac::default() && mac.0[0] & 1 == 0,
        _ => true,
    };
    name.first().is_some_and(u8::is_ascii_alphanumeric)
        && name.len() <= MAX_NAME
        && name.iter().all(is_plain)
        && has_sound_body
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index};

    use super::*;
    use crate::model::fixtures::seeded;

    const ENDS: Ends = Ends {
        from: IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1)),
        to: None,
    };

    fn key() -> Key {
        Key::new(b"sixteen bytes ok", true)
    }

    fn messages() -> Vec<Message> {
        let question = Question {
            addresses: [[0xff; 16]; 2],
            ports: [u16::MAX; 2],
            numbers: [u32::MAX; 2],
            protocol: 6,
            tcp_flags: 0xff,
        };
        let (nonce, offer) = (u64::MAX, Offer::default());
        let bodies = [
            Body::Hello {
                offer: offer.clone(),
                backends: nonce,
            },
            Body::Challenge { nonce },
            Body::Introduction {
                nonce,
                mac: Mac([2; 6]),
                offer,
            },
            Body::Welcome { session: nonce },
            Body::Ask {
                batch: nonce,
                questions: vec![question; MAX_QUESTIONS],
            },
            Body::Answer {
                session: nonce,
                batch: nonce,
                backends: vec![Some(([0xff; 16], u16::MAX)); MAX_QUESTIONS],
            },
        ];
        let message = |body| Message {
            sender: "n".repeat(MAX_NAME).into(),
            session: nonce,
            sequence: nonce,
            body,
        };
        bodies.map(message).into()
    }

    #[test]
    fn a_message_fits_a_datagram_and_opens_only_with_its_key_and_between_its_addresses() {
        for message in messages() {
            let datagram = key().seal(&message, ENDS);
            assert!(datagram.len() <= MAX_DATAGRAM, "{}", datagram.len());
            assert_eq!(key().open(&datagram, ENDS), Ok(message));
            let other = [192, 0, 2, 2].into();
            for ends in [
                Ends {
                    from: other,
                    ..ENDS
                },
                Ends {
                    to: Some(other),
                    ..ENDS
                },
            ] {
                assert_eq!(key().open(&datagram, ends), Err(Rejection::Unsigned));
            }
            let public = Key::read(None).unwrap();
            assert_eq!(public.open(&datagram, ENDS), Err(Rejection::Unsigned));
        }
    }

    #[test]
    fn a_name_that_is_no_nodes_is_malformed() {
        for name in ["", "..", "a/b", "a\nb", "a?watch"] {
            let message = Message {
                sender: name.into(),
                ..messages().remove(0)
            };
            let opened = key().open(&key().seal(&message, ENDS), ENDS);
            assert_eq!(opened, Err(Rejection::Malformed), "{name:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded(20_000))]

        /// Without a secret key anybody can sign, so the parser behind the signature is fuzzed too.
        #[test]
        fn a_damaged_datagram_is_rejected_and_one_signed_anew_is_rejected_or_sound(
            which: Index,
            edits in vec(any::<(Index, u8)>(), 1..6),
            cut in prop::option::weighted(0.2, any::<Index>()),
            has_short_name: bool,
        ) {
            let mut message = which.get(&messages()).clone();
            if has_short_name {
                message.sender = "n".into();
            }
            let whole = key().seal(&message, ENDS);
            let mut payload = whole[..whole.len() - TAG].to_vec();
            for (place, byte) in edits {
                *place.get_mut(&mut payload) = byte;
            }
            payload.truncate(cut.map_or(usize::MAX, |cut| cut.index(payload.len())));

            let damaged = [&payload, &whole[whole.len() - TAG..]].concat();
            prop_assert_eq!(key().open(&damaged, ENDS).is_ok(), damaged == whole);
            if let Ok(opened) = key().open(&key().sign(payload, ENDS), ENDS) {
                prop_assert!(!opened.sender.contains(['/', '\n', '\0']));
                prop_assert!(key().seal(&opened, ENDS).len() <= MAX_DATAGRAM);
            }
        }
    }
}
