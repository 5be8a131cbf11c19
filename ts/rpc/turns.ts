// Methods and the sources of streams take turns, so that they may share scratch memory.
//
// What an async function returns, or a generator yields, can be copied only a few microtasks later. Other user code that
// ran in those microtasks could overwrite it. So a turn lasts until the result has been copied, or until no microtask is
// left, which shows that the code is waiting for something else. There is one turn for the whole thread, as memory is.
import { afterMicrotasks } from '../common/promises'
import { Queue } from '../common/queue'

let holder: object | undefined
const waiting = new Queue<{ next: object; grant: () => void }>()
let turnsGiven = 0
let isWatching = false

function give(next: object): void {
  holder = next
  turnsGiven++
  if (!isWatching) watch()
}

function watch(): void {
  const watched = turnsGiven
  isWatching = true
  afterMicrotasks(() => {
    isWatching = false
    if (!holder) return
    // A later holder may have yet to run its microtasks.
    if (turnsGiven === watched) endTurn(holder)
    else watch()
  })
}

export function isTurnFree(): boolean {
  return holder === undefined
}

/** Returns undefined if `next` has the turn now, and otherwise a promise of it. */
export function takeTurn(next: object): Promise<void> | undefined {
  if (holder === undefined) give(next)
  return holder === next ? undefined : new Promise((grant) => waiting.push({ next, grant }))
}

/** Does nothing unless `ending` still has the turn. */
export function endTurn(ending: object): void {
  if (holder !== ending) return
  holder = undefined
  const first = waiting.shift()
  if (!first) return
  give(first.next)
  first.grant()
}
