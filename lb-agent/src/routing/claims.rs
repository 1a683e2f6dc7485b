//! Which Service gets a frontend that several ask for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::model::{FrontendKind, Name, SocketAddress};

/// The lowest wins. Every field comes from the object itself, so all nodes agree on the winner,
/// whatever order they saw the Services in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub kind: FrontendKind,
    pub created: u64,
    pub service: Name,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Conflict {
    pub frontend: SocketAddress,
    pub winner: Name,
    pub loser: Name,
}

impl std::fmt::Display for Conflict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            frontend,
            winner,
            loser,
        } = self;
        write!(
            f,
            "Services {winner} and {loser} both claim {frontend}; {winner} keeps it"
        )
    }
}

/// Each list is sorted and never empty.
#[derive(Debug, Default)]
pub struct Claims(BTreeMap<SocketAddress, SmallVec<[Claim; 1]>>);

impl Claims {
    /// The first frontend that is not less than `start`, with its winner.
    pub fn first_from(&self, start: &SocketAddress) -> Option<(&SocketAddress, &Name)> {
        let (frontend, claims) = self.0.range(start..).next()?;
        Some((frontend, &claims.first()?.service))
    }

    /// Adds or updates a claim, and returns the conflict if that is a new one.
    pub fn add(&mut self, frontend: SocketAddress, claim: Claim) -> Option<Conflict> {
        let claims = self.0.entry(frontend).or_default();
        if claims.contains(&claim) {
            return None;
        }
        claims.retain(|other| other.service != claim.service);
        let place = claims.partition_point(|other| *other < claim);
        claims.insert(place, claim);
        let loser = claims.get(place.max(1))?;
        Some(Conflict {
            frontend,
            winner: claims[0].service.clone(),
            loser: loser.service.clone(),
        })
    }

    pub fn withdraw(&mut self, frontend: &SocketAddress, service: &Name) {
        if let Some(claims) = self.0.get_mut(frontend) {
            claims.retain(|claim| claim.service != *service);
            if claims.is_empty() {
                self.0.remove(frontend);
            }
        }
    }

    pub fn winner(&self, frontend: &SocketAddress) -> Option<&Name> {
        Some(&self.0.get(frontend)?.first()?.service)
    }

    pub fn winners(&self) -> impl Iterator<Item = (&SocketAddress, &Name)> {
        self.0
            .iter()
            .map(|(frontend, claims)| (frontend, &claims[0].service))
    }

    pub fn conflicts(&self) -> impl Iterator<Item = Conflict> {
        self.0.iter().flat_map(|(&frontend, claims)| {
            claims[1..].iter().map(move |loser| Conflict {
                frontend,
                winner: claims[0].service.clone(),
                loser: loser.service.clone(),
            })
        })
    }
}
