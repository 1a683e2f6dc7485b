//! Laying a frontend's backends out in slots, moving as few as possible from those that they have.

use foldhash::HashSet;
use lb_common::Backend;

pub struct Layout {
    /// `None` for a hole.
    slots: Vec<Option<Backend>>,
    /// Sorted.
    newcomers: Vec<Backend>,
}

impl Layout {
    /// The frontend is to have the backends `wanted`, and those of `old` that stay.
    pub fn new(old: &[Backend], stays: impl Fn(&Backend) -> bool, wanted: &[Backend]) -> Self {
        let mut unplaced: HashSet<_> = wanted.iter().collect();
        // A crash in mid-move can leave a backend in two slots, of which it keeps the first.
        let keep = |backend| (stays(backend) || unplaced.remove(backend)).then_some(*backend);
        let slots = old.iter().map(keep).collect();
        let mut newcomers: Vec<_> = unplaced.into_iter().copied().collect();
        newcomers.sort_unstable();
        Self { slots, newcomers }
    }

    pub fn wanted(&self) -> usize {
        self.slots.iter().flatten().count() + self.newcomers.len()
    }

    /// Uses `count` slots, which is at most [`Self::wanted`]. The backends of later slots fill the
    /// holes, and then the newcomers do.
    pub fn fill(mut self, count: usize) -> Box<[Backend]> {
        let displaced = self.slots.split_off(count.min(self.slots.len()));
        let mut fillers = displaced.into_iter().flatten().chain(self.newcomers);
        self.slots.resize(count, None);
        (self.slots.into_iter())
            .filter_map(|slot| slot.or_else(|| fillers.next()))
            .collect()
    }
}
