// Chooses the server for each call. `docs/services.md` gives the rules, which the crate's `rotation.rs` follows too.
//
// The server with the fewest calls under way is chosen, so a slow server gets fewer. But a server that fails at once never has any
// under way. So a failed call goes on counting against its server, as a penalty, for longer than a good call would have lasted.
import type { Clock } from '../common/clock'
import { Queue } from '../common/queue'
import type { ClientCall } from './client-call'

/** A call compares so many servers, whatever their number. */
const MOST_COMPARED = 8
/** While one call is under way, about as many start as are under way in all. A penalty lasts so many times as long. */
const PENALTY_LIVES = 3
/** While the others are full, a server that fails would take every call that waits. So after this many failures in a row, it rests. */
const FAILURES_BEFORE_REST = 3
/** A rest ends with the server's penalties. The other servers may be stuck, so it also ends after a time that doubles. */
const FIRST_REST_MS = 100
const LONGEST_REST_MS = 5000
/** Calls that are made one by one find every server idle. So two slow calls in a row earn one penalty too. */
const SLOW_FACTOR = 2
const SLOW_MARGIN_MS = 5
/** The quickest recent call of a method is forgotten at this rate. */
const QUICK_TIME_GROWTH = 1.05

/** How one server's calls have lately ended. */
export class Standing {
  penalties = 0
  failuresInARow = 0
  restsUntil = 0
  wasLastSlow = false
}

export interface Candidate {
  /** Whether it could take a call to some method. */
  readonly hasRoom: boolean
  hasRoomFor(call: ClientCall): boolean
  readonly standing: Standing
  /** Its calls under way. */
  readonly load: number
  /** Whether it says that it is ready. */
  readonly isReady: boolean
  /** Its connection waits to be resumed, or has ended. */
  readonly isCutOff: boolean
}

export class Rotation<Server extends Candidate> {
  /** When a rest ends that has kept a server from being chosen, or Infinity. */
  nextRestEnd = Infinity
  readonly #clock: Clock
  readonly #ready: Server[] = []
  readonly #unready: Server[] = []
  /** The search starts after the server that was chosen last, so that equally loaded servers take turns. */
  #lastChosen = 0
  #started = 0
  /** Each has the number of calls that had started when it was given. */
  readonly #penalties = new Queue<{ standing: Standing; started: number }>()
  readonly #quickMsByMethod = new Map<string, number>()

  constructor(clock: Clock) {
    this.#clock = clock
  }

  get size(): number {
    return this.#ready.length + this.#unready.length
  }

  /** The servers that may be given calls: those that are ready, or all if none is. */
  get #candidates(): readonly Server[] {
    return this.#ready.length > 0 ? this.#ready : this.#unready
  }

  add(server: Server): void {
    const servers = server.isReady ? this.#ready : this.#unready
    servers.push(server)
  }

  /** Returns whether the server was here. */
  remove(server: Server): boolean {
    const servers = this.#ready.includes(server) ? this.#ready : this.#unready
    const index = servers.indexOf(server)
    if (index >= 0) servers.splice(index, 1)
    return index >= 0
  }

  /** `underWay` is the number of calls that all servers have. */
  choose(call: ClientCall, underWay: number): Server | undefined {
    if (this.#penalties.size > 0) this.#dropOldPenalties(underWay)
    const servers = this.#candidates
    if (servers.length === 1) return servers[0].hasRoomFor(call) ? servers[0] : undefined
    const first = this.#lastChosen + 1
    const chosen = this.#leastLoaded(call, first, true)
    if (chosen && !chosen.isCutOff) return chosen
    return this.#heedsRests ? chosen : this.#leastLoaded(call, first, false)
  }

  /** Whether a call to some method could be given to a server. */
  get hasRoom(): boolean {
    const heedsRests = this.#heedsRests
    return this.#candidates.some((server) => server.hasRoom && !(heedsRests && this.#isResting(server)))
  }

  /** A server rests only while there is another to wait for. */
  get #heedsRests(): boolean {
    return this.#candidates.some((server) => !server.isCutOff && !this.#isResting(server))
  }

  #isResting({ standing }: Server): boolean {
    if (standing.penalties === 0 || standing.restsUntil === 0 || standing.restsUntil <= this.#clock.now()) return false
    this.nextRestEnd = Math.min(this.nextRestEnd, standing.restsUntil)
    return true
  }

  #leastLoaded(call: ClientCall, first: number, heedsRests: boolean): Server | undefined {
    const servers = this.#candidates
    let best: Server | undefined
    let bestLoad = Infinity
    for (let step = 0, compared = 0; step < servers.length && compared < MOST_COMPARED && bestLoad > 0; step++) {
      const index = (first + step) % servers.length
      const server = servers[index]
      if (!server.hasRoomFor(call) || (heedsRests && this.#isResting(server))) continue
      const load = server.isCutOff ? Number.MAX_SAFE_INTEGER : server.load + server.standing.penalties
      if (!server.isCutOff) compared++
      if (load >= bestLoad) continue
      best = server
      bestLoad = load
      this.#lastChosen = index
    }
    return best
  }

  #dropOldPenalties(underWay: number): void {
    const oldest = this.#started - PENALTY_LIVES * (underWay + this.size)
    for (let next = this.#penalties.first; next && next.value.started < oldest; next = this.#penalties.first) {
      next.value.standing.penalties--
      this.#penalties.shift()
    }
  }

  noteStart(): void {
    this.#started++
  }

  noteFailure({ standing }: Server): void {
    if (this.size < 2) return
    const doublings = ++standing.failuresInARow - FAILURES_BEFORE_REST
    if (doublings >= 0)
      standing.restsUntil = this.#clock.now() + Math.min(FIRST_REST_MS * 2 ** doublings, LONGEST_REST_MS)
    this.#penalise(standing)
  }

  noteSuccess({ standing }: Server): void {
    standing.failuresInARow = standing.restsUntil = 0
  }

  /** For a call that has succeeded, and streams neither way. */
  noteDuration({ standing }: Server, method: string, ms: number): void {
    const quickMs = this.#quickMsByMethod.get(method) ?? ms
    const isSlow = ms > SLOW_FACTOR * quickMs + SLOW_MARGIN_MS
    if (isSlow && standing.wasLastSlow && standing.penalties === 0) this.#penalise(standing)
    standing.wasLastSlow = isSlow
    this.#quickMsByMethod.set(method, Math.min(ms, QUICK_TIME_GROWTH * (quickMs + 0.001)))
  }

  #penalise(standing: Standing): void {
    standing.penalties++
    this.#penalties.push({ standing, started: this.#started })
  }
}
