//! The choice of apiserver.

use fastrand::Rng;
use hyper::Uri;

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub url: Uri,
    /// It came from `default/kubernetes`, not from the operator.
    pub is_learned: bool,
}

pub struct Servers {
    /// Those that were given, of which there is at least one, and then those that were learned.
    known: Vec<Server>,
    current: Server,
    /// Whether the current one has answered since it was chosen.
    has_answered: bool,
    /// Those that have been left in this round.
    left: Vec<Server>,
    /// Those of them that never answered.
    unanswered: Vec<Server>,
    /// How often all have been tried in vain since the last answer.
    failed_rounds: u32,
}

impl Servers {
    /// Starts at a random one, so that a cluster's agents spread over them.
    pub fn new(given: Vec<Uri>, rng: &mut Rng) -> Self {
        let server = |url| Server {
            url,
            is_learned: false,
        };
        let known: Vec<_> = given.into_iter().map(server).collect();
        Self {
            current: known[rng.usize(..known.len())].clone(),
            known,
            has_answered: false,
            left: Vec::new(),
            unanswered: Vec::new(),
            failed_rounds: 0,
        }
    }

    pub fn learn(&mut self, urls: Vec<Uri>) {
        self.known.retain(|server| !server.is_learned);
        let endpoint = |url: &Uri| (url.host().map(str::to_owned), url.port_u16().unwrap_or(443));
        for url in urls {
            if !(self.known.iter()).any(|known| endpoint(&known.url) == endpoint(&url)) {
                let is_learned = true;
                self.known.push(Server { url, is_learned });
            }
        }
    }

    pub fn current(&self) -> &Server {
        &self.current
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered
    }

    pub fn has_others(&self) -> bool {
        self.known.iter().any(|server| *server != self.current)
    }

    pub fn failed_rounds(&self) -> u32 {
        self.failed_rounds
    }

    pub fn on_answer(&mut self) {
        (self.has_answered, self.failed_rounds) = (true, 0);
        self.left.clear();
        self.unanswered.clear();
    }

    /// One of those that were given, or with `or_learned` of all.
    pub fn any_other(&self, or_learned: bool, rng: &mut Rng) -> Option<Server> {
        let others = self.known.iter().filter(|server| **server != self.current);
        let allowed = others.filter(|server| or_learned || !server.is_learned);
        allowed.min_by_key(|_| rng.u32(..)).cloned()
    }

    pub fn choose(&mut self, server: Server) {
        (self.current, self.has_answered) = (server, false);
    }

    /// Moves to a random one of those not yet tried, and to a given one before any that was learned.
    /// Returns true if every one has now failed to answer.
    pub fn leave(&mut self, rng: &mut Rng) -> bool {
        self.left.push(self.current.clone());
        if !self.has_answered {
            self.unanswered.push(self.current.clone());
        }
        let is_outage = (self.known.iter()).all(|server| self.unanswered.contains(server));
        if is_outage {
            self.failed_rounds += 1;
            self.unanswered.clear();
        }
        if self.known.iter().all(|server| self.left.contains(server)) {
            self.left.clone_from(&self.unanswered);
        }
        let untried = self
            .known
            .iter()
            .filter(|server| !self.left.contains(server));
        let next = untried.min_by_key(|server| (server.is_learned, rng.u32(..)));
        self.choose(next.unwrap_or(&self.current).clone());
        is_outage
    }
}
