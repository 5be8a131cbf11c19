//! Checks with loom that no work is forgotten between the threads that change a task and the thread that polls. The slot's state is
//! the real one, on loom's atomics. The list and the lease are the smallest copies of `run_list.rs` and `policy.rs`.

#[allow(clippy::duplicate_mod, dead_code)]
#[path = "slot_state.rs"]
mod slot_state;

use std::rc::Rc;

use loom::sync::atomic::AtomicBool;
use loom::sync::atomic::Ordering::SeqCst;
use loom::sync::{Mutex, atomic};
use loom::thread;
use slot_state::{Causes, SlotState, Wants};

#[derive(Default)]
struct List {
    /// How often the slot stands on the list.
    entries: usize,
    is_in_hand: bool,
}

#[derive(Default)]
struct Poller {
    slot: SlotState,
    list: Mutex<List>,
    /// The task's unfinished work. Its lock stands for the connection's.
    work: Mutex<usize>,
    is_leased: AtomicBool,
}

impl Poller {
    /// As a call on a connection does.
    fn add_work(&self) {
        *self.work.lock().unwrap() += 1;
        if self.slot.schedule(Causes::WOKEN) {
            self.list.lock().unwrap().entries += 1;
        }
    }

    fn run_list(&self) {
        {
            let mut list = self.list.lock().unwrap();
            assert!(list.entries + usize::from(list.is_in_hand) <= 1, "a task is listed twice");
            if std::mem::take(&mut list.entries) == 0 {
                return;
            }
            list.is_in_hand = true;
        }
        if !self.slot.take_causes().is_empty() {
            *self.work.lock().unwrap() = 0;
        }
        self.slot.set_wants(Wants::NOTHING);
        let mut list = self.list.lock().unwrap();
        list.is_in_hand = false;
        list.entries += usize::from(!self.slot.try_unlist());
    }

    /// Returns whether the thread sleeps with no timer.
    fn stand_in(&self) -> bool {
        self.is_leased.store(false, SeqCst);
        self.run_list();
        let list = self.list.lock().unwrap();
        !list.is_in_hand && (list.entries == 0 || !self.slot.has_cause())
    }

    /// loom treats a `SeqCst` load as weaker than it is, so this reads with a swap.
    fn take_lease(&self) {
        self.is_leased.swap(true, SeqCst);
    }

    fn work(&self) -> usize {
        *self.work.lock().unwrap()
    }
}

fn spawn<T: 'static>(poller: &Rc<Poller>, act: fn(&Poller) -> T) -> thread::JoinHandle<T> {
    let poller = poller.clone();
    thread::spawn(move || act(&poller))
}

#[test]
fn work_that_comes_while_a_task_runs_keeps_the_task_listed() {
    loom::model(|| {
        let poller = Rc::new(Poller::default());
        poller.add_work();
        let threads = [spawn(&poller, Poller::add_work), spawn(&poller, Poller::run_list)];
        poller.run_list();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        poller.run_list();
        assert_eq!(poller.work(), 0);
    });
}

/// Returns whether any order of the two threads leaves work with no lease, and the background thread asleep.
fn can_forget_work(call: fn(&Poller)) -> bool {
    let is_forgotten = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    let found = is_forgotten.clone();
    loom::model(move || {
        let poller = Rc::new(Poller { is_leased: true.into(), ..Poller::default() });
        let background = spawn(&poller, Poller::stand_in);
        call(&poller);
        let is_asleep = background.join().unwrap();
        found.fetch_or(is_asleep && poller.work() > 0 && !poller.is_leased.load(SeqCst), SeqCst);
    });
    is_forgotten.load(SeqCst)
}

#[test]
fn a_call_must_take_the_lease_after_its_change_and_then_nothing_is_forgotten() {
    assert!(!can_forget_work(|poller| (poller.add_work(), poller.take_lease()).1));
    assert!(can_forget_work(|poller| (poller.take_lease(), poller.add_work()).1));
}
