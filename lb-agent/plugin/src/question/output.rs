//! What the plugin reads of `lb-agent`'s JSON.
//!
//! A cluster may run older and newer agents than the plugin. So states are plain text, and a
//! field that the first release lacked has a default.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
};

use serde::Deserialize;

macro_rules! outputs {
    ($($item:item)+) => {$(
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        $item
    )+};
}

outputs! {
    pub struct Status {
        pub version: String,
        pub ready: bool,
        pub problems: Vec<String>,
        pub health_mode: String,
        pub source: Source,
        pub services: usize,
        pub backends: BTreeMap<String, usize>,
        pub conflicts: Vec<Conflict>,
    }

    pub struct Source {
        pub listed: bool,
        pub error: Option<String>,
    }

    pub struct Conflict {
        pub frontend: Address,
        pub winner: String,
        pub loser: String,
    }

    pub struct Address {
        pub address: IpAddr,
        pub port: u16,
        pub protocol: String,
    }

    pub struct Backend {
        #[serde(flatten)]
        pub address: Address,
        pub node: Option<String>,
        pub state: String,
        pub reason: Option<String>,
        #[serde(default)]
        pub dead: bool,
        pub evidence: String,
        #[serde(default)]
        pub services: Vec<String>,
    }

    pub struct Explanation {
        pub health_mode: String,
        pub frontends: Vec<Frontend>,
        pub backends: Vec<ExplainedBackend>,
        #[serde(default)]
        pub announced: Vec<Announced>,
        pub problems: Vec<String>,
    }

    pub struct Frontend {
        #[serde(flatten)]
        pub address: Address,
        pub action: String,
        pub fail_open: bool,
    }

    pub struct ExplainedBackend {
        #[serde(flatten)]
        pub backend: Backend,
        pub apiserver: String,
        pub in_maps: Vec<Address>,
    }

    pub struct Announced {
        pub address: IpAddr,
        pub holder: Option<String>,
        pub why: String,
    }

    pub struct Finding {
        pub check: String,
        pub severity: String,
        pub finding: String,
        pub cure: Option<String>,
    }

    pub struct HealthSwitch {
        pub mode: String,
        pub configured: String,
        pub switched: bool,
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = SocketAddr::new(self.address, self.port);
        write!(f, "{address}/{}", self.protocol)
    }
}
