mod common;

use common::{pair, pair_with, pattern, region_of};
use futures_util::future::try_join_all;
use weftnet::{Access, ConnectionOptions, ErrorKind, Region, Token, TransferOptions, TransferRange};

const SIZE: usize = 2_500_000;

#[tokio::test]
async fn reads_and_writes_with_and_without_copies_on_one_rail_and_two() {
    for rails in [1, 2] {
        let (a, b) = pair_with(rails, ConnectionOptions::default(), ConnectionOptions::default()).await;
        let exposure = a.expose_region(region_of(&pattern(SIZE, 1)), Access::ReadWrite).unwrap();
        let token = Token::from_bytes(&exposure.token().to_bytes()).unwrap();

        let (mut copied, mut progress) = (vec![0; SIZE - 5], Vec::new());
        let options =
            TransferOptions::default().remote_offset(5).on_progress(|done, total| progress.push((done, total)));
        b.read(&token, &mut copied, options).await.unwrap();
        assert!(
            copied == pattern(SIZE, 1)[5..] && progress.is_sorted() && progress.last() == Some(&(SIZE - 5, SIZE - 5))
        );

        b.write(&token, &pattern(SIZE, 2), TransferOptions::default()).await.unwrap();
        let mut region = Region::new(SIZE).unwrap();
        b.read_zero_copy(&token, &mut region, TransferOptions::default()).await.unwrap();
        assert!(region[..] == pattern(SIZE, 2));

        b.write_zero_copy(&token, &region.slice(..10).unwrap(), TransferOptions::default().remote_offset(100))
            .await
            .unwrap();
        let mut given_back = exposure.revoke().await;
        assert_eq!(given_back.get_mut().unwrap()[100..110], pattern(10, 2));
    }
}

#[tokio::test]
async fn a_bad_token_or_range_fails_the_call_alone() {
    let ((a, b), (other, _peer)) = (pair().await, pair().await);
    let region = region_of(&[7; 100]);
    let [open, revoked, foreign] = [&a, &a, &other].map(|owner| owner.expose(region.slice(10..20).unwrap()).unwrap());
    let (revoked_token, options) = (revoked.token(), TransferOptions::default);
    revoked.revoke().await;
    let mut target = [0; 10];
    for outcome in [
        b.read(&open.token(), &mut target, options().remote_offset(1)).await,
        b.write(&open.token(), &[1], options()).await,
        b.read(&revoked_token, &mut target, options()).await,
        b.read(&foreign.token(), &mut target, options()).await,
    ] {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::RemoteAccess);
    }
    assert_eq!((target, &region[..]), ([0; 10], &[7; 100][..]));
    b.read(&open.token(), &mut target, options()).await.unwrap();
    assert_eq!(target, [7; 10]);
}

/// 500 ranges of uneven lengths, in order in local memory and far apart in the peer's.
fn scattered() -> impl Iterator<Item = TransferRange> {
    (0..500).map(|index| TransferRange {
        remote_offset: (index * 77 % 500 * 5000) as u64,
        local_offset: index * 5000,
        len: index * 31 % 4999,
    })
}

/// What each range leaves in zeroed memory. `places` gives its offsets in the source and in the target.
fn moved(source: &[u8], places: impl Fn(&TransferRange) -> (usize, usize)) -> Vec<u8> {
    let mut target = vec![0; SIZE];
    for range in scattered() {
        let (from, to) = places(&range);
        target[to..][..range.len].copy_from_slice(&source[from..][..range.len]);
    }
    target
}

#[tokio::test]
async fn batches_move_their_ranges_and_nothing_else_before_their_notices() {
    for (rails, is_staged) in [(1, true), (1, false), (2, true), (2, false)] {
        let (a, b) = pair_with(rails, ConnectionOptions::default(), ConnectionOptions::default()).await;
        let exposure = a.expose_region(Region::new(SIZE).unwrap(), Access::ReadWrite).unwrap();
        let (token, source, mut target) = (exposure.token(), region_of(&pattern(SIZE, 1)), Region::new(SIZE).unwrap());
        let notify = |text, tag| TransferOptions::default().notify(text, tag);
        if is_staged {
            b.write_many(&token, &source, scattered(), notify("written", 1)).await.unwrap();
            b.read_many(&token, target.get_mut().unwrap(), scattered(), notify("read", 2)).await.unwrap();
        } else {
            b.write_many_zero_copy(&token, &source.slice(..).unwrap(), scattered(), notify("written", 1))
                .await
                .unwrap();
            b.read_many_zero_copy(&token, &mut target, scattered(), notify("read", 2)).await.unwrap();
        }
        for (text, tag) in [("written", 1), ("read", 2)] {
            let notice = a.recv().await.unwrap().unwrap();
            assert_eq!((&notice.data[..], notice.tag), (text.as_bytes(), tag));
        }
        assert!(target[..] == moved(&source, |range| (range.local_offset, range.local_offset)));
        let mut given_back = exposure.revoke().await;
        let expected = moved(&source, |range| (range.local_offset, range.remote_offset as usize));
        assert!(given_back.get_mut().unwrap() == expected);
    }
}

#[tokio::test]
async fn a_batch_that_fails_moves_nothing_and_sends_no_notice() {
    let (a, b) = pair().await;
    let exposure = a.expose_region(Region::new(100).unwrap(), Access::Write).unwrap();
    let (token, notify) = (exposure.token(), |tag| TransferOptions::default().notify("never", tag));
    let ranges = |last| [0, 10, last].map(|remote_offset| TransferRange { remote_offset, local_offset: 0, len: 5 });
    for (last, options) in [(96, notify(0)), (95, notify(0).remote_offset(1)), (u64::MAX, notify(0).remote_offset(1))] {
        let error = b.write_many(&token, &[1; 5], ranges(last), options).await.unwrap_err();
        assert!(error.kind() == ErrorKind::OutOfRange && error.to_string().contains("range 2 "), "{error}");
    }
    let bad_tag = b.write_many(&token, &[1; 5], ranges(95), notify(u64::MAX)).await;
    let bad_access = b.read_many(&token, &mut [0; 5], ranges(95), notify(0)).await;
    assert_eq!(
        [bad_tag, bad_access].map(|it| it.unwrap_err().kind()),
        [ErrorKind::OutOfRange, ErrorKind::RemoteAccess]
    );
    b.write_many(&token, &[], [], TransferOptions::default().notify("empty", 0)).await.unwrap();
    assert_eq!(a.recv().await.unwrap().unwrap().data, "empty");
    assert_eq!(exposure.revoke().await.get_mut().unwrap(), [0; 100]);
}

#[tokio::test]
async fn a_close_waits_for_the_notices_of_calls_that_were_made_together() {
    let (a, b) = pair().await;
    let exposure = a.expose_region(Region::new(SIZE).unwrap(), Access::Write).unwrap();
    let (token, source) = (exposure.token(), pattern(SIZE, 3));
    let write = |(index, piece)| {
        b.write(&token, piece, TransferOptions::default().remote_offset(index * 100_000).notify("", index))
    };
    let writes = try_join_all((0..).zip(source.chunks(100_000)).map(write));
    let read_tags = async {
        let mut tags = Vec::new();
        while let Some(notice) = a.recv().await.unwrap() {
            tags.push(notice.tag);
        }
        tags.sort();
        tags
    };
    let (written, closed, tags) = tokio::join!(biased; writes, b.close(), read_tags);
    assert!(written.is_ok() && closed.is_ok(), "{written:?}, {closed:?}");
    assert_eq!(tags, Vec::from_iter(0..25));
    assert!(exposure.revoke().await.get_mut().unwrap() == source);
}
