//! What the crate does to the process around it: it changes nothing global, and gives back what it has closed.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, fs, panic, ptr, thread};

use crate::common::{manager, pattern};
use tokio::runtime::Builder;
use weftnet::{ConnectOptions, Connection, ErrorKind, ListenOptions, Listener, Manager, Mesh};

/// Runs the calling test again in a process that does nothing else. Returns whether this is that process.
fn is_alone() -> bool {
    const ALONE: &str = "WEFTNET_TEST_ALONE";
    if env::var_os(ALONE).is_some() {
        return true;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    // Left to itself, glibc keeps large freed blocks, and resident memory says little about what is in use.
    command.env(ALONE, "1").env("MALLOC_MMAP_THRESHOLD_", "65536");
    let output = command.args(["--exact", thread::current().name().unwrap()]).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
    false
}

async fn open(manager: &Manager, address: &str) -> (Listener, Connection, Connection) {
    let listener = manager.listen(address, ListenOptions::default()).await.unwrap();
    let dialled = manager.connect(listener.address(), ConnectOptions::default()).await.unwrap();
    let accepted = listener.accept().await.unwrap();
    (listener, dialled, accepted)
}

fn handler_of(signal: i32) -> libc::sighandler_t {
    // SAFETY: all zeroes is a valid `sigaction`, and a null new action only reads the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    }
}

#[test]
fn the_first_use_changes_no_signal_handler_and_undoes_no_change() {
    if !is_alone() {
        return;
    }
    let handlers = || [libc::SIGINT, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGABRT].map(handler_of);
    let (before, loading) = (handlers(), thread::spawn(manager));
    for action in [libc::SIG_IGN, libc::SIG_DFL].into_iter().cycle() {
        // SAFETY: neither action runs any code.
        unsafe { libc::signal(libc::SIGTERM, action) };
        thread::sleep(Duration::from_millis(1));
        assert_eq!((handlers(), handler_of(libc::SIGTERM)), (before, action));
        if loading.is_finished() {
            break;
        }
    }
    loading.join().unwrap();
}

#[test]
fn the_environment_and_the_panic_hook_stay_the_programs_own() {
    if !is_alone() {
        return;
    }
    static HOOK_CALLS: AtomicUsize = AtomicUsize::new(0);
    let (variables, is_over) = (Vec::from_iter(env::vars_os()), AtomicBool::new(false));
    let print = panic::take_hook();
    panic::set_hook(Box::new(|_| _ = HOOK_CALLS.fetch_add(1, SeqCst)));
    let exchange = async |address| {
        let (_listener, a, b) = open(&manager(), address).await;
        let (received, sent) = tokio::join!(b.recv(), a.send("hello"));
        assert!(sent.is_ok() && received.unwrap().unwrap().data == "hello");
    };
    let own_panics = thread::scope(|scope| {
        let panicking = scope.spawn(|| {
            let panic_once = || (!is_over.load(SeqCst)).then(|| panic::catch_unwind(|| assert!(is_over.load(SeqCst))));
            std::iter::from_fn(panic_once).filter(Result::is_err).count()
        });
        let _over = scopeguard::guard((), |()| is_over.store(true, SeqCst));
        for address in ["127.0.0.1:0", "tcp;ofi_rxm://127.0.0.1:0"] {
            Builder::new_current_thread().build().unwrap().block_on(exchange(address));
            Builder::new_current_thread().enable_all().build().unwrap().block_on(exchange(address));
        }
        drop(_over);
        panicking.join().unwrap()
    });
    panic::set_hook(print);
    assert_eq!(HOOK_CALLS.load(SeqCst), own_panics);
    assert_eq!(Vec::from_iter(env::vars_os()), variables);
}

fn descriptors_and_threads() -> [usize; 2] {
    ["fd", "task"].map(|kind| fs::read_dir(format!("/proc/self/{kind}")).unwrap().count())
}

fn resident_mib() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split_whitespace().skip_while(|word| *word != "VmRSS:").nth(1).unwrap();
    kib.parse::<usize>().unwrap() >> 10
}

#[tokio::test]
async fn a_closed_manager_that_is_kept_holds_nothing_but_what_is_unread() {
    if !is_alone() {
        return;
    }
    let message = pattern(3_000_000, 0);
    let use_and_close = async |round: usize| {
        let address = ["127.0.0.1:0", "tcp://127.0.0.1:0", "udp;ofi_rxd://127.0.0.1:0"][round % 3];
        let manager = Manager::new(weftnet::ManagerOptions::default().runtime_has_io(round.is_multiple_of(2))).unwrap();
        let (listener, a, b) = open(&manager, address).await;
        let (sent, received) = tokio::join!(a.send(&message), b.recv());
        assert!(sent.is_ok() && received.unwrap().unwrap().data == message);
        a.send("unread").await.unwrap();
        a.flush().await.unwrap();
        let member = async || Mesh::listen(&manager, address, ListenOptions::default()).await.unwrap();
        let (mesh, other) = (member().await, member().await);
        mesh.peer(other.address(), ConnectOptions::default()).await.unwrap();
        manager.close().await.unwrap();
        (manager, listener, a, b, mesh)
    };
    let mut kept = vec![use_and_close(2).await];
    let (before, resident_before) = (descriptors_and_threads(), resident_mib());
    for round in 0..18 {
        kept.push(use_and_close(round).await);
    }
    // A thread that has been joined can stay in the list for an instant.
    let start = Instant::now();
    while descriptors_and_threads().iter().zip(before).any(|(now, before)| *now > before) {
        assert!(start.elapsed() < Duration::from_secs(5), "{before:?} became {:?}", descriptors_and_threads());
        tokio::task::yield_now().await;
    }
    assert!(resident_mib() < resident_before + 8, "{resident_before} MiB became {}", resident_mib());

    for (manager, listener, a, b, mesh) in kept {
        assert_eq!(b.recv().await.unwrap().unwrap().data, "unread");
        assert!(b.recv().await.unwrap().is_none() && b.closed().await.is_ok() && manager.close().await.is_ok());
        assert_eq!((manager.stats().messages_sent, a.stats().messages_sent), (2, 2));
        assert_eq!(a.send("late").await.unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!(listener.accept().await.unwrap_err().kind(), ErrorKind::Closed);
        assert!(mesh.next_disconnect().await.unwrap().1.is_ok() && mesh.next_disconnect().await.is_none());
    }
}
