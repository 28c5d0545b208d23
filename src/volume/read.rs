//! Reading a selection: cached voxels, with the pending writes laid over them.

use std::sync::Arc;

use super::Volume;
use super::cache::{Content, Loaded, SLOT_BYTES, Slot, Unit};
use super::loans::Loans;
use super::pending::Overlay;
use super::sweep::Reading;
use crate::error::{IoContext, Result};
use crate::index::{Lattice, Placement, Selection};

/// Where a read puts its voxels.
struct Output<'a> {
    placement: &'a Placement,
    bytes: &'a mut [u8],
    loans: Option<&'a mut Loans>,
}

impl Volume {
    /// Fills `out` with the selection, in C order and little-endian.
    pub(crate) fn read(self: &Arc<Self>, selection: &Selection, out: &mut [u8]) -> Result<()> {
        self.read_part(selection, out, None, None)
    }

    /// As [`Self::read`]. Knowing the file that is being read allows prefetch and bands. With
    /// `loans`, parts of `out` may be left to them.
    pub(crate) fn read_part(
        self: &Arc<Self>,
        selection: &Selection,
        out: &mut [u8],
        reading: Option<Reading>,
        loans: Option<&mut Loans>,
    ) -> Result<()> {
        if selection.count() == 0 {
            return Ok(());
        }
        self.check_metadata()?;
        let target = Placement::dense(selection, self.item_size());
        let wanted = target.lattice();
        // Taken before the chunks: a publish in between then shows twice, and not never.
        let overlay = self.pending.lock().overlay(self, wanted);
        if !overlay.covers(wanted) {
            let loans = loans.filter(|_| overlay.is_empty());
            let plan = reading.map(|reading| {
                self.engine
                    .sweeps
                    .plan(self, wanted, reading, loans.is_some())
            });
            let mut plan = plan.unwrap_or_default();
            let prefetch: Vec<_> = self
                .as_cached(std::mem::take(&mut plan.prefetch).into_iter(), None)
                .collect();
            let units = self.as_cached(plan.units(self, wanted), Some(wanted));
            self.read_units(
                units,
                &prefetch,
                &overlay,
                &mut Output {
                    placement: &target,
                    bytes: out,
                    loans,
                },
            )?;
        }
        overlay.apply(self.item_size(), &target, out)
    }

    /// Works through `units` in windows, so that a read far wider than the cache pins little of it.
    fn read_units(
        self: &Arc<Self>,
        units: Box<dyn Iterator<Item = Unit> + '_>,
        mut prefetch: &[Unit],
        overlay: &Overlay,
        out: &mut Output,
    ) -> Result<()> {
        let (wanted, window_bytes) = (
            out.placement.lattice(),
            self.engine.settings.cache_bytes / 8,
        );
        let mut units = units
            .filter(|unit| !overlay.hides(self, unit, wanted))
            .peekable();
        while units.peek().is_some() {
            let (mut window, mut bytes) = (Vec::new(), 0);
            while let Some(unit) =
                units.next_if(|unit| bytes == 0 || bytes + self.unit_bytes(unit) <= window_bytes)
            {
                bytes += self.unit_bytes(&unit) + SLOT_BYTES;
                window.push(unit);
            }
            let record_found = self.record_last_found();
            let mut slots = self.request(&window, false);
            if units.peek().is_none() && !prefetch.is_empty() {
                self.request(std::mem::take(&mut prefetch), true);
            }
            for (number, unit) in window.iter().enumerate() {
                // A load that was under way may be older than the record that vouches for these voxels.
                if record_found.is_some_and(|found| {
                    self.wait(&slots[number..]).is_ok() && slots[number].value.wait().1 < found
                }) {
                    slots[number] = self.request(std::slice::from_ref(unit), false).remove(0);
                }
                match (
                    self.wait(&slots[number..])
                        .and_then(|loaded| self.deliver(&slots[number], loaded, out)),
                    unit,
                ) {
                    // A band fails as a whole, but a bad chunk may fail only the reads that touch it.
                    (Err(_), Unit::Band(band)) => {
                        let part = wanted.clip(&band.region);
                        let chunks = part
                            .iter()
                            .flat_map(|part| self.description().grid.cells_touching(part));
                        self.read_units(Box::new(chunks.map(Unit::Chunk)), &[], overlay, out)?;
                    }
                    (outcome, _) => outcome.inspect_err(|error| self.engine.report(error))?,
                }
            }
        }
        Ok(())
    }

    /// The first of `slots`. Rather than idle, this thread loads it or those after it.
    fn wait<'a>(&self, slots: &'a [Arc<Slot>]) -> Result<&'a Loaded> {
        let helped = if self.is_remote() { &slots[..1] } else { slots };
        for slot in helped.iter().take_while(|_| slots[0].value.get().is_none()) {
            slot.job.run_unless_started();
        }
        slots[0].value.wait().0.as_deref().map_err(Clone::clone)
    }

    fn deliver(&self, slot: &Arc<Slot>, loaded: &Loaded, out: &mut Output) -> Result<()> {
        let Output {
            placement: target,
            bytes: out,
            loans,
        } = out;
        match &loaded.content {
            Content::Fill => self.copy_fill(loaded.placement.lattice(), target, out),
            Content::Memory(voxels) => {
                let Some(transfer) = loaded.placement.transfer(target) else {
                    return Ok(());
                };
                let most_pinned = self.engine.settings.cache_bytes as usize / 4;
                if !loans
                    .as_mut()
                    .is_some_and(|loans| loans.try_add(slot, &transfer, most_pinned))
                {
                    transfer.copy(voxels, out);
                }
            }
            Content::Disk(extent) => extent
                .read(&loaded.placement, target, out)
                .at("the spill file")?,
        }
        Ok(())
    }

    pub(super) fn copy_fill(&self, voxels: &Lattice, target: &Placement, out: &mut [u8]) {
        Placement::constant(voxels.clone(), self.item_size()).copy(
            &self.description().fill,
            target,
            out,
        );
    }

    /// Checks recently used chunks against the storage, for files that stay open and that the
    /// kernel serves from its own cache. A difference shows in [`Self::changes`].
    pub(crate) fn look_for_outside_changes(self: &Arc<Self>) {
        const CHECKED: usize = 4096;
        let mut watched = self.watched.lock();
        if watched.elapsed() >= self.refresh {
            *watched = std::time::Instant::now();
            self.request(
                &self.engine.cache.expired(self.id, self.refresh, CHECKED),
                true,
            );
        }
    }
}
