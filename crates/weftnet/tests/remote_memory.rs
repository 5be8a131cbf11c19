mod common;

use common::{pair, pair_with, pattern, region_of};
use weftnet::{Access, ConnectionOptions, ErrorKind, Region, Token, TransferOptions};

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
