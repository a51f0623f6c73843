use tokio::process::Command;

use crate::run::{Run, command, within};

#[tokio::test]
#[ignore = "needs chromium; run scripts/test"]
async fn the_page_draws_every_worker() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("merge.html");
    let mut merge = command("-o host --chunks-per-dev 3 -c 10000 --iter 2 --report");
    Run::start(merge.arg(&page)).finish().await.succeeded();

    let mut chromium = Command::new("chromium");
    chromium.args(["--headless", "--no-sandbox", "--dump-dom", "--disable-background-networking"]);
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND");
    chromium.arg(format!("--user-data-dir={}", folder.path().join("profile").display()));
    let output = within(chromium.arg(&page).kill_on_drop(true).output()).await.unwrap();
    let dom = String::from_utf8(output.stdout).unwrap();
    let (_, body) = dom.rsplit_once("<h1>").unwrap();

    assert!(body.contains("9000 of 9000, verified"));
    assert_eq!(body.matches("js-plotly-plot").count(), 4);
    // Each worker is a row of the timeline and of the totals, and a row and column of the heat map.
    for rank in 0..3 {
        assert_eq!(body.matches(&format!(">worker {rank}</text>")).count(), 4);
    }
    // Six spans an iteration and four totals for each worker, and one kind of memory.
    assert_eq!(body.matches(r#"<g class="point">"#).count(), 3 * (6 * 2 + 4) + 1);
}
