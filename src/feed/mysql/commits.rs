//! When a commit in the binlog is visible. It is written there first, and may then wait for a replica.

use super::position;
use super::server::Server;
use crate::feed::{Commit, Position};
use crate::sql::{Fault, texts};

/// With no GTIDs: the connections that may be between the binlog and the end of their commit.
const COMMITTING: &str = "
    SELECT id FROM information_schema.processlist
    WHERE command <> 'Sleep' AND (state LIKE '%commit%' OR state LIKE '%semi-sync%' OR state = 'query end')";

async fn variable(server: &mut Server, name: &str) -> Result<String, Fault> {
    Ok(texts::<1>(&mut *server.link, &format!("SELECT @@GLOBAL.{name}"), &[])
        .await?
        .concat()
        .concat())
}

async fn committing(server: &mut Server) -> Result<Vec<Commit>, Fault> {
    let ids = texts(&mut *server.link, COMMITTING, &[]).await?;
    Ok(ids.iter().filter_map(|[id]| id.parse().ok().map(Commit::Thread)).collect())
}

/// The ranges of a set such as `uuid:1-5:7:tag:1-2,uuid:3`, each with its source. An owned GTID is
/// followed by `#thread`.
fn ranges(set: &str) -> Vec<(String, u64, u64)> {
    let mut ranges = Vec::new();
    for (uuid, rest) in set.split(',').filter_map(|it| it.trim().split_once(':')) {
        let mut source = uuid.replace('-', "");
        for item in rest.split(':').filter_map(|item| item.split('#').next()) {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            match first.parse().ok().zip(last.parse().ok()) {
                Some((first, last)) => ranges.push((source.clone(), first, last)),
                None => source = uuid.replace('-', "") + item,
            }
        }
    }
    ranges
}

/// The commits up to `end` that may not be visible yet.
pub async fn under_way(server: &mut Server, end: Position) -> Result<Vec<Commit>, Fault> {
    if server.is_mariadb {
        Ok(vec![Commit::At(end)])
    } else if server.has_gtids {
        let owned = ranges(&variable(server, "gtid_owned").await?);
        Ok(owned.into_iter().map(|(source, number, _)| Commit::Gtid(source, number)).collect())
    } else {
        committing(server).await
    }
}

pub async fn are_visible(server: &mut Server, commits: &[&Commit]) -> Result<Vec<bool>, Fault> {
    let (mut snapshot, mut owned, mut busy) = (0, Vec::new(), Vec::new());
    if server.is_mariadb {
        let status = texts(&mut *server.link, "SHOW STATUS LIKE 'Binlog_snapshot_%'", &[]).await?;
        let value =
            |name| status.iter().find(|[it, _]| it.ends_with(name)).map_or("", |[_, value]| value);
        snapshot =
            position(value("file").as_bytes(), value("position").parse().unwrap_or_default());
    }
    // A GTID is owned from before it is in the binlog until its commit has ended.
    if commits.iter().any(|commit| matches!(commit, Commit::Gtid(..))) {
        owned = ranges(&variable(server, "gtid_owned").await?);
    }
    if commits.iter().any(|commit| matches!(commit, Commit::Thread(_))) {
        busy = committing(server).await?;
    }
    let is_visible = |commit: &&Commit| match commit {
        Commit::At(position) => *position <= snapshot,
        Commit::Gtid(source, number) => !owned
            .iter()
            .any(|(other, first, last)| other == source && (first..=last).contains(&number)),
        other => !busy.contains(other),
    };
    Ok(commits.iter().map(is_visible).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_gtid_set_has_ranges_tags_and_owners() {
        let expected = [("ab", 1, 5), ("ab", 7, 7), ("abt", 2, 2), ("cd", 9, 9)];
        assert_eq!(
            super::ranges("a-b:1-5:7:t:2,\nc-d:9#41"),
            expected.map(|(a, b, c)| (a.into(), b, c))
        );
    }
}
