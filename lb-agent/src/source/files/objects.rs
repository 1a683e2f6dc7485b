//! The objects of all manifest files by name, so that an edit costs no more than its own file.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use anyhow::{Result, ensure};
use smallvec::SmallVec;

use super::{
    MAX_OBJECTS,
    parse::{Entry, Id},
    shown,
};
use crate::model::{Change, Listing, Slice};

#[derive(Default)]
pub struct Objects {
    /// Each list is sorted by place, and never empty.
    definitions: BTreeMap<Id, SmallVec<[Definition; 1]>>,
    /// What may have changed since the last report, with the change that would delete it.
    unreported: BTreeMap<Id, Change>,
    /// The slices that were made from `Endpoints` objects.
    fallbacks: BTreeSet<Id>,
    is_listed: bool,
}

struct Definition {
    path: Arc<Path>,
    line: u64,
    change: Change,
}

impl Objects {
    /// Puts `entries` in place of the objects `old` of a file, and returns their names. An object
    /// that the edit has spoilt stays as it was.
    pub fn replace(&mut self, path: &Path, old: Vec<Id>, entries: Vec<Entry>) -> Vec<Id> {
        let mut last_good: BTreeMap<_, _> = old
            .into_iter()
            .filter_map(|id| self.remove(&id, path).map(|change| (id, change)))
            .collect();
        let path = Arc::<Path>::from(path);
        let mut names = Vec::with_capacity(entries.len());
        for Entry {
            id,
            line,
            is_fallback,
            change,
        } in entries
        {
            let Some(change) = change.or_else(|| last_good.remove(&id)) else {
                continue;
            };
            self.note(&id, &change);
            self.fallbacks.extend(is_fallback.then(|| id.clone()));
            let namesakes = self.definitions.entry(id.clone()).or_default();
            let place = namesakes.partition_point(|other| other.path <= path);
            let path = path.clone();
            namesakes.insert(place, Definition { path, line, change });
            names.push(id);
        }
        names
    }

    fn remove(&mut self, id: &Id, path: &Path) -> Option<Change> {
        let namesakes = self.definitions.get_mut(id)?;
        let place = namesakes.iter().position(|other| *other.path == *path)?;
        let Definition { change, .. } = namesakes.remove(place);
        if namesakes.is_empty() {
            self.definitions.remove(id);
            self.fallbacks.remove(id);
        }
        self.note(id, &change);
        Some(change)
    }

    fn note(&mut self, id: &Id, change: &Change) {
        let deletion = match change {
            Change::Service(name, _) => Change::Service(name.clone(), None),
            Change::Slice(name, _) => Change::Slice(name.clone(), None),
            Change::Node(name, _) => Change::Node(name.clone(), None),
            Change::NodeCount(_) | Change::Listed(_) | Change::Together(_) => return,
        };
        self.unreported.insert(id.clone(), deletion);
    }

    /// Two different objects of one name are an error: either could be meant.
    pub fn check(&self) -> Result<()> {
        for id in self.unreported.keys() {
            let namesakes = self.definitions.get(id).map_or(&[][..], |all| all);
            for [first, second] in namesakes.array_windows() {
                ensure!(
                    first.change == second.change,
                    "{}:{}: {} differs from its namesake at {}:{}; remove one",
                    shown(&second.path),
                    second.line,
                    id.description,
                    shown(&first.path),
                    first.line
                );
            }
        }
        ensure!(
            self.definitions.len() <= MAX_OBJECTS,
            "the manifests hold more than {MAX_OBJECTS} objects"
        );
        Ok(())
    }

    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.definitions.values().map(|all| &all[0].change)
    }

    /// Every slice, with its file and line.
    pub fn slices(&self) -> impl Iterator<Item = (&Id, &Slice, &Path, u64)> {
        self.definitions
            .iter()
            .filter_map(|(id, namesakes)| match &namesakes[0] {
                Definition {
                    change: Change::Slice(_, Some(slice)),
                    path,
                    line,
                } => Some((id, slice, &**path, *line)),
                _ => None,
            })
    }

    /// Has all fallbacks reported again, and returns those whose Service has a real slice.
    fn review_fallbacks(&mut self) -> BTreeSet<Id> {
        if self.fallbacks.is_empty() || self.unreported.is_empty() {
            return BTreeSet::new();
        }
        let (fallbacks, real): (Vec<_>, Vec<_>) =
            (self.slices()).partition(|(id, ..)| self.fallbacks.contains(id));
        let served = BTreeSet::from_iter(real.iter().map(|(_, slice, ..)| &slice.service));
        let (mut superseded, mut deletions) = (BTreeSet::new(), Vec::new());
        for (id, slice, ..) in fallbacks {
            superseded.extend(served.contains(&slice.service).then(|| id.clone()));
            deletions.push((id.clone(), Change::Slice(slice.name.clone(), None)));
        }
        self.unreported.extend(deletions);
        superseded
    }

    /// What has changed since the last report that succeeded. The first is a full list.
    pub fn report(&mut self) -> Result<Vec<Change>> {
        self.check()?;
        let superseded = self.review_fallbacks();
        let (mut changes, others): (Vec<_>, Vec<_>) = std::mem::take(&mut self.unreported)
            .into_iter()
            .map(|(id, deletion)| {
                let namesakes = self
                    .definitions
                    .get(&id)
                    .filter(|_| !superseded.contains(&id));
                namesakes.map_or(deletion, |all| all[0].change.clone())
            })
            .partition(|change| matches!(change, Change::Node(..)));
        if !std::mem::replace(&mut self.is_listed, true) {
            changes.push(Change::Listed(listing(others)));
        } else if !others.is_empty() {
            changes.push(Change::Together(others));
        }
        Ok(changes)
    }
}

fn listing(changes: Vec<Change>) -> Listing {
    let mut listing = Listing::default();
    for change in changes {
        match change {
            Change::Service(_, service) => listing.services.extend(service),
            Change::Slice(_, slice) => listing.slices.extend(slice),
            _ => {}
        }
    }
    listing
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::model::{
        Cluster, Service,
        fixtures::{name, seeded, service},
    };

    const FILES: [&str; 3] = ["a", "b", "c"];

    /// A number for its name, and one for its address.
    type Object = (u8, u8);

    fn entry((number, host): Object) -> Entry {
        let text = format!("web-{number}");
        let service = service(&text, &format!("10.96.0.{host}"));
        Entry {
            change: Some(Change::Service(name(&text), Some(service))),
            id: Id {
                description: text.into(),
            },
            line: 1,
            is_fallback: false,
        }
    }

    fn write(objects: &mut Objects, file: usize, old: Vec<Id>, content: &[Object]) -> Vec<Id> {
        let entries = content.iter().copied().map(entry).collect();
        objects.replace(Path::new(FILES[file]), old, entries)
    }

    /// `None` if the objects are ambiguous.
    fn follow(objects: &mut Objects, cluster: &mut Cluster) -> Option<Vec<Arc<Service>>> {
        for change in objects.report().ok()? {
            cluster.apply(change, &mut |_, _| {});
        }
        Some(cluster.services().cloned().collect())
    }

    #[test]
    fn an_edit_reports_only_its_own_file() {
        let mut objects = Objects::default();
        write(&mut objects, 0, Vec::new(), &[(1, 1)]);
        let old = write(&mut objects, 1, Vec::new(), &[(2, 2)]);
        objects.report().unwrap();
        assert_eq!(objects.report().unwrap(), []);

        write(&mut objects, 1, old, &[]);
        let deletion = Change::Service(name("web-2"), None);
        assert_eq!(
            objects.report().unwrap(),
            [Change::Together(vec![deletion])]
        );
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn edits_come_to_the_same_as_a_fresh_read(
            edits in vec((0..FILES.len(), vec((0..6u8, 1..3u8), 0..3)), 1..12),
        ) {
            let (mut objects, mut cluster) = (Objects::default(), Cluster::default());
            let mut names = FILES.map(|_| Vec::new());
            let mut contents = FILES.map(|_| Vec::new());
            for (file, content) in edits {
                names[file] = write(&mut objects, file, std::mem::take(&mut names[file]), &content);
                contents[file] = content;

                let mut fresh = Objects::default();
                for (file, content) in contents.iter().enumerate() {
                    write(&mut fresh, file, Vec::new(), content);
                }
                prop_assert_eq!(
                    follow(&mut objects, &mut cluster),
                    follow(&mut fresh, &mut Cluster::default())
                );
            }
        }
    }
}
