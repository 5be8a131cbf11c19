//! Checks with loom that a task which moves between pollers ends up on its new poller's list, once, whatever the other threads do.
//! The slot's state is the real one, on loom's atomics. The rest is the smallest copy of `task_slot.rs` and `run_list.rs`.

#[allow(clippy::duplicate_mod, dead_code)]
#[path = "slot_state.rs"]
mod slot_state;

use std::rc::Rc;

use loom::sync::atomic::AtomicUsize;
use loom::sync::atomic::Ordering::Relaxed;
use loom::sync::{Mutex, atomic};
use loom::thread;
use slot_state::{Causes, SlotState};

const OLD: usize = 0;
const NEW: usize = 1;

#[derive(Default)]
struct Slot {
    state: SlotState,
    home: Mutex<usize>,
    home_number: AtomicUsize,
    /// How often the slot stands on each poller's list.
    lists: [Mutex<usize>; 2],
    /// A fault, to show that the model can find one.
    unlocks_home_early: bool,
}

impl Slot {
    fn schedule(&self) {
        if self.state.schedule(Causes::WOKEN) {
            self.enlist();
        }
    }

    fn enlist(&self) {
        let home = self.home.lock().unwrap();
        let list = &self.lists[*home];
        let _home = (!self.unlocks_home_early).then_some(home);
        *list.lock().unwrap() += 1;
    }

    fn move_to_new_poller(&self) {
        {
            let mut home = self.home.lock().unwrap();
            self.home_number.store(NEW, Relaxed);
            *home = NEW;
        }
        let was_waiting = self.take_from_old_list();
        if self.state.schedule(Causes::WOKEN) || was_waiting {
            self.enlist();
        }
    }

    fn take_from_old_list(&self) -> bool {
        std::mem::take(&mut *self.lists[OLD].lock().unwrap()) > 0
    }

    fn run_old_list(&self) {
        if !self.take_from_old_list() {
            return;
        }
        self.state.take_causes();
        let mut list = self.lists[OLD].lock().unwrap();
        if self.home_number.load(Relaxed) == OLD {
            *list += usize::from(!self.state.try_unlist());
        } else {
            drop(list);
            self.enlist();
            self.schedule();
        }
    }
}

/// Moves the slot while another thread acts. Returns whether every order of the two threads leaves it due on its new list alone.
fn always_arrives(unlocks_home_early: bool, before: fn(&Slot), meanwhile: fn(&Slot)) -> bool {
    let is_astray = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    let found = is_astray.clone();
    loom::model(move || {
        let slot = Rc::new(Slot { unlocks_home_early, ..Slot::default() });
        before(&slot);
        let for_other = slot.clone();
        let other = thread::spawn(move || meanwhile(&for_other));
        slot.move_to_new_poller();
        other.join().unwrap();
        let entries = slot.lists.each_ref().map(|list| *list.lock().unwrap());
        found.fetch_or(entries != [0, 1] || !slot.state.has_cause(), Relaxed);
    });
    !is_astray.load(Relaxed)
}

#[test]
fn a_task_that_moves_while_its_old_poller_runs_it_is_passed_on() {
    assert!(always_arrives(false, Slot::schedule, Slot::run_old_list));
}

#[test]
fn a_task_that_is_scheduled_as_it_moves_arrives_only_if_its_home_stays_locked() {
    let schedule_and_run = |slot: &Slot| (slot.schedule(), slot.run_old_list()).1;
    assert!(always_arrives(false, |_| (), schedule_and_run));
    assert!(always_arrives(false, |_| (), Slot::schedule));
    assert!(!always_arrives(true, |_| (), Slot::schedule));
}
