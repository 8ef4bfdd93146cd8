for (const graph of document.querySelectorAll(".graph")) {
  const traceNode = (node) => {
    graph.classList.toggle("tracing", node !== null);
    const related = new Set([node]);
    for (const edge of graph.querySelectorAll(".edge")) {
      const { source, target } = edge.dataset, isTraced = node === source || node === target;
      edge.classList.toggle("traced", isTraced);
      if (isTraced) related.add(source).add(target);
    }
    for (const other of graph.querySelectorAll(".node")) {
      other.classList.toggle("traced", related.has(other.dataset.node));
    }
  };
  for (const node of graph.querySelectorAll(".node")) {
    for (const type of ["mouseenter", "focus"]) node.addEventListener(type, () => traceNode(node.dataset.node));
    for (const type of ["mouseleave", "blur"]) node.addEventListener(type, () => traceNode(null));
  }
}
