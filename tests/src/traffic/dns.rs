//! Real CoreDNS, and a query that tells which instance answered.

use std::sync::Arc;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, Question, TYPE};

use super::{Dial, Failure, Protocol};
use crate::system::{tool, write_file};
use crate::{Daemon, Family, Host, SETTLE, eventually};

const WHO: &str = "who.lab";

impl Host {
    /// Runs CoreDNS on port 53. The TXT record of `who.lab` is the host's name.
    pub fn serve_dns(&self) -> Arc<Daemon> {
        let name = self.name();
        let corefile = format!(
            r#". {{
                template IN TXT {WHO} {{
                    answer "{WHO}. 0 IN TXT {name}"
                }}
            }}"#
        );
        let corefile = write_file(format!("{name}/Corefile"), corefile);
        let daemon = self.spawn(
            &tool("coredns"),
            vec![format!("-conf={}", corefile.display())],
        );
        eventually("CoreDNS answers", SETTLE, || {
            daemon.assert_alive();
            self.dial(Protocol::Udp, self.port(Family::V4, 53))
                .resolve()
        });
        daemon
    }
}

impl Dial<'_> {
    /// Sends one DNS query over UDP and returns the name of the host that answered.
    pub fn resolve(self) -> Result<String, Failure> {
        let mut query = Packet::new_query(fastrand::u16(..));
        let question = Question::new(
            Name::new_unchecked(WHO),
            TYPE::TXT.into(),
            CLASS::IN.into(),
            false,
        );
        query.questions.push(question);

        let connection = self.connect()?;
        connection.send(&query.build_bytes_vec().expect("a valid query"))?;
        let reply = connection.receive()?;
        let name =
            Packet::parse(&reply)
                .ok()
                .and_then(|mut reply| match reply.answers.pop()?.rdata {
                    RData::TXT(text) if reply.id() == query.id() => text.try_into().ok(),
                    _ => None,
                });
        name.ok_or_else(|| Failure::Other(format!("unexpected DNS reply {reply:02x?}")))
    }
}
