for (const chart of document.querySelectorAll(".chart")) {
  const config = { responsive: true, displaylogo: false };
  Plotly.newPlot(chart, { ...JSON.parse(chart.dataset.figure), config });
}
