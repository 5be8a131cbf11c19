/** Gives code outside ava the `teardown` that the other helpers need. */
export async function scoped(body) {
  const steps = []
  try {
    return await body({ teardown: (step) => steps.unshift(step) })
  } finally {
    for (const step of steps) await step()
  }
}
