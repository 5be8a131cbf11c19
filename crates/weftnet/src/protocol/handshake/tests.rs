use super::*;
use crate::protocol::Declined;
use crate::protocol::fuzzing::hello;
use crate::protocol::wire::HEADER;
use crate::tls::{Tls, TlsMode};

const NOT_OFFERED: MoveAnswer = MoveAnswer::Declined(Declined::NotOffered);

fn pair(secrets: [&str; 2], seeds: [u8; 2]) -> [Handshake; 2] {
    let [dialler, acceptor] = seeds.map(|seed| Greeting::new([seed; 24], true, 0, None));
    let secret = |index: usize| Some(Secret(secrets[index].as_bytes().into()));
    [
        Handshake::new(Side::Dialler, secret(0), None, dialler.clone(), acceptor.clone()).unwrap(),
        Handshake::new(Side::Acceptor, secret(1), None, acceptor, dialler).unwrap(),
    ]
}

fn first_page(dialler: &mut Handshake) -> Vec<u8> {
    let (Step::SendProof(page) | Step::SendTls(page)) = dialler.start() else { panic!() };
    page
}

fn readdressed(mut page: Vec<u8>, to: &Handshake) -> Vec<u8> {
    page[..8].copy_from_slice(&to.ours.cookie().to_le_bytes());
    page
}

#[test]
fn each_end_proves_the_secret() {
    let [mut dialler, mut acceptor] = pair(["key", "key"], [1, 2]);
    let Ok(Step::SendProof(answer)) = acceptor.handle_page(&first_page(&mut dialler)) else { panic!() };
    assert!(matches!(dialler.handle_page(&answer), Ok(Step::Proved)));
    assert_eq!(dialler.rail_secret().unwrap().0, acceptor.rail_secret().unwrap().0);
}

#[test]
fn wrong_replayed_and_reflected_proofs_are_refused() {
    let is_refused = |end: &mut Handshake, page| {
        matches!(end.handle_page(&readdressed(page, end)), Ok(Step::Refuse(Refusal::WrongSecret)))
    };
    let [mut wrong, mut acceptor] = pair(["guess", "key"], [1, 2]);
    assert!(is_refused(&mut acceptor, first_page(&mut wrong)));
    let [mut recorded, _] = pair(["key", "key"], [1, 3]);
    let proof = first_page(&mut recorded);
    assert!(is_refused(&mut acceptor, proof.clone()));
    assert!(is_refused(&mut recorded, proof));
}

#[test]
fn a_hello_before_the_proof_is_a_violation() {
    let [mut dialler, mut acceptor] = pair(["key", "key"], [1, 2]);
    let page = dialler.page(kind::HELLO, &[1; 48]);
    assert!(acceptor.handle_page(&page).unwrap_err().to_string().contains("out of place"));
}

fn proved_pair() -> [Handshake; 2] {
    let [mut dialler, mut acceptor] = pair(["key", "key"], [1, 2]);
    let Ok(Step::SendProof(proof)) = acceptor.handle_page(&first_page(&mut dialler)) else { panic!() };
    dialler.handle_page(&proof).unwrap();
    [dialler, acceptor]
}

#[test]
fn nobody_on_the_path_can_answer_a_move_for_the_acceptor() {
    for is_forged in [false, true] {
        let [mut dialler, mut acceptor] = proved_pair();
        let request = dialler.move_page(&MoveRequest::SharedMemory);
        let answer = if is_forged {
            acceptor.page(kind::MOVED, &NOT_OFFERED.encode())
        } else {
            assert!(matches!(acceptor.handle_page(&request), Ok(Step::Move(MoveRequest::SharedMemory))));
            acceptor.move_answer_page(&NOT_OFFERED)
        };
        assert!(matches!(dialler.handle_page(&answer), Ok(Step::MoveAnswered(NOT_OFFERED))));
        let step = acceptor.handle_page(&dialler.hello_page(&hello(1)));
        assert_eq!(matches!(step, Ok(Step::Refuse(Refusal::Altered))), is_forged);
    }
}

#[test]
fn a_move_is_asked_for_once_after_the_proofs_and_its_keys_follow_the_addresses() {
    let [mut stranger, mut unproved] = pair(["guess", "key"], [1, 2]);
    assert!(unproved.handle_page(&stranger.move_page(&MoveRequest::SharedMemory)).is_err());
    let [mut dialler, mut acceptor] = proved_pair();
    let request = dialler.move_page(&MoveRequest::SharedMemory);
    assert!(acceptor.handle_page(&request).is_ok() && acceptor.handle_page(&request).is_err());

    let [from, proxy, to] = ["127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3"].map(|text| text.parse().unwrap());
    let ours = dialler.move_keys(from, to).unwrap();
    let is_match = |theirs: MoveKeys| (theirs.name == ours.name, ours.is_proof(&theirs.proof()));
    assert_eq!(is_match(acceptor.move_keys(from, to).unwrap()), (true, true));
    assert_eq!(is_match(acceptor.move_keys(proxy, to).unwrap()), (false, false));
    assert_eq!(is_match(stranger.move_keys(from, to).unwrap()), (false, false));
}

#[test]
fn a_dialler_may_ask_for_four_transports_in_turn() {
    let [mut dialler, mut acceptor] = proved_pair();
    let request = MoveRequest::Fabric { provider: "udp;ofi_rxd".into(), path: [7; 16], endpoint: vec![1, 2, 3] };
    for _ in 0..MOST_MOVES {
        let answer = MoveAnswer::Offered { device_count: 2, endpoint: vec![4, 5] };
        assert!(matches!(acceptor.handle_page(&dialler.move_page(&request)), Ok(Step::Move(got)) if got == request));
        let answered = dialler.handle_page(&acceptor.move_answer_page(&answer));
        assert!(matches!(answered, Ok(Step::MoveAnswered(got)) if got == answer));
    }
    assert!(acceptor.handle_page(&dialler.move_page(&request)).is_err());
}

/// Runs a handshake whose six messages pass through `relay`. Returns each end's view of the other's hello, or the
/// refusal that ended it.
fn relayed(offer: Greeting, mut relay: impl FnMut(usize, &mut Vec<u8>)) -> Result<[Hello; 2], Refusal> {
    let mut pass = |index, mut bytes| {
        relay(index, &mut bytes);
        bytes
    };
    let receive = |end: &mut Handshake, page: Vec<u8>| match end.handle_page(&page) {
        Ok(Step::Refuse(refusal)) => Err(refusal),
        other => other.map_err(|_| Refusal::Malformed),
    };
    let secret = Some(Secret(b"key"[..].into()));
    let request = Greeting::decode(&pass(0, offer.encode()))?;
    let answer = request.answer([2; 24], true, 7);
    let mut dialler =
        Handshake::new(Side::Dialler, secret.clone(), None, offer, Greeting::decode(&pass(1, answer.encode()))?)?;
    let mut acceptor = Handshake::new(Side::Acceptor, secret, None, answer, request)?;
    let Step::SendProof(proof) = receive(&mut acceptor, pass(2, first_page(&mut dialler)))? else { panic!() };
    receive(&mut dialler, pass(3, proof))?;
    let Step::Hello(of_dialler) = receive(&mut acceptor, pass(4, dialler.hello_page(&hello(2))))? else { panic!() };
    let Step::Hello(of_acceptor) = receive(&mut dialler, pass(5, acceptor.hello_page(&hello(1))))? else { panic!() };
    Ok([of_dialler, of_acceptor])
}

fn offer() -> Greeting {
    Greeting::new([1; 24], true, 0, None)
}

#[test]
fn each_end_reads_the_hello_that_the_other_sent() {
    assert_eq!(relayed(offer(), |_, _| ()), Ok([hello(2), hello(1)]));
}

#[test]
fn no_bit_of_a_greeting_a_proof_or_a_hello_can_change_unnoticed() {
    let mut lengths = Vec::new();
    relayed(offer(), |_, bytes| lengths.push(bytes.len())).unwrap();
    for (message, len) in lengths.into_iter().enumerate() {
        for bit in 8 * if message < 2 { 0 } else { HEADER }..8 * len {
            let flip = |index, bytes: &mut Vec<u8>| {
                if index == message {
                    bytes[bit / 8] ^= 1 << (bit % 8);
                }
            };
            assert!(relayed(offer(), flip).is_err(), "bit {bit} of message {message}");
        }
    }
}

fn greetings() -> [Greeting; 2] {
    [1, 2].map(|seed| Greeting::new([seed; 24], true, 0, None).with_tls(Some(TlsMode::Anonymous)))
}

/// Every such pair has the same greetings, as those on both sides of someone in the middle can.
fn pair_after_tls(secret: &str) -> ([Handshake; 2], Vec<u8>) {
    let ([ours, theirs], secret, tls) = (greetings(), Some(Secret(secret.as_bytes().into())), Tls::anonymous());
    let mut dialler =
        Handshake::new(Side::Dialler, secret.clone(), tls.dial("").ok(), ours.clone(), theirs.clone()).unwrap();
    let mut acceptor = Handshake::new(Side::Acceptor, secret, tls.accept().ok(), theirs, ours).unwrap();
    let mut page = first_page(&mut dialler);
    loop {
        let Ok(Step::SendTls(answer)) = acceptor.handle_page(&page) else { panic!() };
        match dialler.handle_page(&answer).unwrap() {
            Step::SendTls(next) => page = next,
            Step::SendProof(proof) => return ([dialler, acceptor], proof),
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_proof_holds_in_its_own_tls_session_alone() {
    let ([dialler, mut acceptor], proof) = pair_after_tls("key");
    assert!(matches!(acceptor.handle_page(&proof), Ok(Step::SendProof(_))));
    assert_eq!(dialler.rail_secret().unwrap().0, acceptor.rail_secret().unwrap().0);

    // Someone in the middle ends one TLS session, and passes the dialler's proof on in another.
    let ([_, mut poses_as_acceptor], proof) = pair_after_tls("key");
    let ([mut poses_as_dialler, mut victim], own_proof) = pair_after_tls("key");
    victim.open(&own_proof).unwrap();
    let passed_on = poses_as_dialler.seal(poses_as_acceptor.open(&proof).unwrap());
    assert!(matches!(victim.handle_page(&passed_on), Ok(Step::Refuse(Refusal::WrongSecret))));
    // Nor do the secret and the greetings give the key of further rails.
    assert_ne!(victim.rail_secret().unwrap().0, acceptor.rail_secret().unwrap().0);
}

#[test]
fn nobody_can_talk_an_end_out_of_encrypting() {
    let secret = Some(Secret(b"key"[..].into()));
    let accept = |request: Greeting| {
        let answer = request.answer([2; 24], true, 7).with_tls(Some(TlsMode::Anonymous));
        Handshake::new(Side::Acceptor, secret.clone(), Tls::anonymous().accept().ok(), answer, request)
    };
    let [request, _] = greetings();
    assert_eq!(accept(offer()).unwrap_err(), Refusal::TlsOnOneEnd);
    for kind in [kind::PROOF, kind::MOVE, kind::HELLO] {
        let mut acceptor = accept(request.clone()).unwrap();
        let page = clear_page(&acceptor.ours, kind, &[0; 100]);
        assert!(matches!(acceptor.handle_page(&page), Ok(Step::Refuse(Refusal::TlsFailed))));
        let ([_, mut secured], _) = pair_after_tls("key");
        assert!(matches!(secured.handle_page(&page), Ok(Step::Refuse(Refusal::Altered))));
    }
}
