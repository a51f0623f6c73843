//! The queries: tpchgen's templates, filled in with the values that TPC-H validates with.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::expressions::col;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning};
use tpchgen_arrow::LineItemArrow;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Query {
    Tpch(u8),
    /// Shuffles all of `lineitem` by its order key, and does next to nothing with it.
    Repartition,
}

/// Each query's parameters, and what is appended to it: TPC-H's limit on its rows, and a last sort
/// key where rows could tie, so that results can be compared in order.
const FILLINGS: [(&str, &str); 22] = [
    ("90", ""),
    ("15|BRASS|EUROPE", " limit 100"),
    ("BUILDING|1995-03-15", ", l_orderkey limit 10"),
    ("1993-07-01", ""),
    ("ASIA|1994-01-01", ""),
    ("1994-01-01|0.06|24", ""),
    ("FRANCE|GERMANY", ""),
    ("BRAZIL|AMERICA|ECONOMY ANODIZED STEEL", ""),
    ("green", ""),
    ("1993-10-01", ", c_custkey limit 20"),
    ("GERMANY|FRACTION", ", ps_partkey"),
    ("MAIL|SHIP|1994-01-01", ""),
    ("special|requests", ""),
    ("1995-09-01", ""),
    ("1996-01-01", ""),
    ("Brand#45|MEDIUM POLISHED|49|14|23|45|19|3|36|9", ""),
    ("Brand#23|MED BOX", ""),
    ("300", ", o_orderkey limit 100"),
    ("Brand#12|Brand#23|Brand#34|1|10|20", ""),
    ("forest|1994-01-01|CANADA", ""),
    ("SAUDI ARABIA", " limit 100"),
    ("13|31|23|29|30|18|17", ""),
];

impl Query {
    pub fn all() -> impl Iterator<Item = Self> {
        (1..=22).map(Self::Tpch).chain([Self::Repartition])
    }

    /// The statements to run in turn. Query 15 has three, of which only one gives rows.
    pub fn statements(self, scale_factor: f64) -> Vec<String> {
        let Self::Tpch(number) = self else {
            let schema = LineItemArrow::schema_ref();
            let counts = schema.fields().iter().map(|field| format!(", count({})", field.name()));
            return vec![format!(
                "select sum(l_orderkey){} from lineitem",
                String::from_iter(counts)
            )];
        };
        let template = tpchgen::q_and_a::queries::query(number.into()).expect("it is from 1 to 22");
        // DataFusion takes no precision on an interval.
        let mut text = template.replace(" day (3)", " day").replace("revenue:s", "revenue0");
        let (parameters, tail) = FILLINGS[usize::from(number) - 1];
        let parameters = parameters.replace("FRACTION", &format!("{:.10}", 0.0001 / scale_factor));
        // From the last, since `:1` begins `:10`.
        for (index, value) in Vec::from_iter(parameters.split('|')).into_iter().enumerate().rev() {
            text = text.replace(&format!(":{}", index + 1), value);
        }
        let statements = text.split(';').map(str::trim).filter(|statement| !statement.is_empty());
        statements.map(|statement| format!("{statement}{tail}")).collect()
    }
}

impl FromStr for Query {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(number @ 1..=22) => Ok(Self::Tpch(number)),
            _ if text == "repartition" => Ok(Self::Repartition),
            _ => Err("give a number from 1 to 22, or `repartition`"),
        }
    }
}

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tpch(number) => f.pad(&format!("Q{number}")),
            Self::Repartition => f.pad("repartition"),
        }
    }
}

/// Puts a shuffle above the scan. SQL cannot ask for one that no operator needs.
#[derive(Debug)]
pub struct RepartitionScan;

impl PhysicalOptimizerRule for RepartitionScan {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let shuffle = |node: Arc<dyn ExecutionPlan>| {
            if !node.children().is_empty() {
                return Ok(Transformed::no(node));
            }
            let key = col("l_orderkey", &node.schema())?;
            let partitioning = Partitioning::Hash(vec![key], config.execution.target_partitions);
            Ok(Transformed::yes(Arc::new(RepartitionExec::try_new(node, partitioning)?) as _))
        };
        plan.transform_up(shuffle).data()
    }

    fn name(&self) -> &str {
        "RepartitionScan"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
