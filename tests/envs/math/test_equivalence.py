"""Pairs of a gold and an answer, by kind. The cases are model-written."""
# ruff: noqa: E501, RUF001

import random
import re

import pytest

from rollgym.envs.math.choices import options_of
from rollgym.envs.math.compare import verdict

# A line is a gold, then the answers that are right for it (after ==), then those that are wrong (after !!).
KINDS = {
    "magnitudes": r"""
        6.6 \times 10^{-34} == 6.6e-34 ;; 66 \cdot 10^{-35} ;; 6.60×10⁻³⁴ ;; \frac{6.6}{10^{34}} ;; 6.6 x 10^-34 !! 1.6×10⁻¹⁹ ;; 0 ;; 6.7e-34
        4.4e-19 == 4.4E-19 ;; 4.40e-019 ;; 4.4 \times 10^{-19} \text{ J} ;; 4.4*10**-19 !! 4.4e-20 ;; 4.4e - 19 ;; -4.4e-19
        \frac{1}{2^{70}} == 2^{-70} ;; 4^{-35} ;; 8.470329e-22 !! 2^{-71} ;; 0 ;; 8.470330e-22 ;; \frac{1}{2^{70}+1}
        \frac{\pi}{10^{30}} == 10^{-30}\pi !! \frac{e}{10^{30}} ;; 0 ;; \frac{x}{10^{30}}
        10^{-20} x == \frac{x}{10^{20}} !! 10^{-21} x ;; 0
        100000000000000000001 == 10^{20}+1 ;; 100,000,000,000,000,000,001 !! 1e20 ;; 100000000000000000000.0
        1e5000 == 10^{5000} !! 10^{5001}
        \frac{1}{2004!} == \frac{2005}{2005!} !! \frac{1}{2005!}
        \pi == 3.141593 ;; 3.14159265 ;; π ;; pi !! 3.14 ;; 3.141592 ;; \pi + 10^{-40} ;; \frac{355}{113}
        \frac13 == 0.333333 ;; 0.\overline{3} ;; 0.\bar3 ;; 0.\dot{3} ;; 0.333... ;; ⅓ ;; {1 \over 3} ;; 33\frac13\% !! 0.33 ;; 0.3333334 ;; 0.\overline{31}
        0.1234567 == .12345670 !! 0.1234568 ;; 0.123457
        0.3 == 0.30000000000000004 ;; 0.1+0.2 ;; 30\% !! 0.3000001 ;; 0.3\%
        3e-4 == 0.0003 ;; 3 \times 10^{-4} !! 3e - 4
        2e-1 == 0.2 ;; 2e - 1 ;; -1 + 2e !! 2e+1
        1234567 == 1,234,567 ;; 1{,}234{,}567 ;; 1\,234\,567 ;; 1,\!234,\!567 ;; +1234567. !! 1,234 ;; 1, 234, 567
        \frac52 == 2{,}5 ;; 2\frac12 ;; 2 1/2 ;; 2½ ;; 5 ÷ 2 ;; \frac{-5}{-2} !! 2(\frac12) ;; 1\frac32 ;; \frac50
        6 == 2(3) ;; (2)(3) ;; 3! ;; \binom42 ;; 2\binom{3}{1} ;; 06 ;; 6th !! 2(4) ;; 2 4 ;; 2 3 ;; 6.0.0
    """,
    "variables": r"""
        2220 == 2220\text{ t} ;; 2220\,\mathrm{m} !! 2220t ;; 2220 m ;; 2220\text{x} ;; 2220\mathbf{v} ;; 2220 ab ;; 2220 abc ;; 2220\mathrm{i}
        3m == 3 m ;; m \cdot 3 ;; m+2m !! 3 meters ;; 3 ;; 3M ;; 3n
        3mg == 3gm ;; 3 \cdot m g !! 3
        n+2m == 2m+n !! n+2
        4R == 2R+2R !! 4r
        2I == I+I !! 2i
        R == R. !! r
        x(x+1) == x^2+x ;; x²+x ;; x**2 + x ;; x(x+1) = x^2+x !! x^2+1 = x^2+x ;; x^2+1 ;; y(y+1)
        xy == yx ;; x \cdot y ;; x y !! x ;; XY
        2ad == 2da !! 2a
        x_1+2x_2 == 2x_{2}+x_{1} ;; x₁+2x₂ !! x_2+2x_1
        |x| == \sqrt{x^2} ;; \left|-x\right| !! x
        f(x)+f(y) == f(y)+f(x) !! f(x+y)
        \cot x == \frac{\cos x}{\sin x} ;; 1/tan(x) !! \tan x
        \frac{1}{x-1}-\frac{1}{x+1} == \frac{2}{x^2-1} !! \frac{2}{x^2+1}
        2^{n+1} == 2 \cdot 2^n !! 2^n+1
        1+2i == 2i+1 ;; \frac{5}{1-2i} !! 1-2i ;; 3
    """,
    "functions": r"""
        e^x \cos x == \cos x \cdot e^x ;; \cos x \, e^{x} ;; \cos(x) e^x ;; \exp(x) \times \cos x !! \cos(xe^x) ;; \cos x + e^x
        \cos(xe^x) == \cos\left(e^x x\right) !! \cos x \cdot e^x ;; \cos x \times e^x ;; \cos x e^x
        \sin x \cdot \cos x == \cos x \sin x ;; \frac12 \sin 2x ;; \sin(2x)/2 !! \sin(x \cos x) ;; \sin 2x/2 ;; \sin 2x
        3^x \ln 3 == \ln 3 \cdot 3^x ;; \ln(3) 3^x ;; \ln 3 \, (3^x) !! \ln(3 \cdot 3^x) ;; \ln 3^{x+1}
        \frac{\ln 3}{\ln 2} == \ln 3 / \ln 2 ;; \log_2 3 ;; \log_23 ;; \frac{\lg 3}{\lg 2} !! \ln(3/\ln 2) ;; \ln\frac32
        \frac{\sin x}{x} == \sin x / x ;; x^{-1}\sin x !! \sin 1
        \frac{\sqrt3}{2} == \sin \pi/3 ;; \sin 2\pi/3 ;; \sqrt3/2 !! \sin \pi/6
        \sin^2 x == (\sin x)^2 ;; \sin(x)^2 ;; 1-\cos^{2} x !! \sin x^2 ;; \sin(\sin x)
        \frac{1}{2n} == 1/(2n) ;; \frac12 n^{-1} !! 1/2n ;; \frac12 n
        \frac{n}{2} == n/2 ;; (1/2)n ;; 1/2 \cdot n !! 1/2n
        \frac{h}{2\pi} == h/2\pi !! h\pi/2
        2 == \log 100 ;; \lfloor \log_2 4 \rfloor ;; \max(1, 2) ;; -2e^{i\pi} ;; ||-3|-1| !! \ln 100 ;; \min\{1, 2\} ;; 2+\frac00 ;; (2, 2) + 0
        15 == 5!! !! 5!
    """,
    "identities": r"""
        \lceil \frac{3n}{2} \rceil == \lfloor \frac{3n+1}{2} \rfloor !! \lfloor \frac{3n}{2} \rfloor ;; \frac{3n}{2}
        \lfloor \frac{n}{2019} \rfloor == \lceil \frac{n-2018}{2019} \rceil !! \lfloor \frac{n-1}{2019} \rfloor ;; \lfloor \frac{n}{2020} \rfloor ;; 0
        \lceil \log_2 n \rceil == \lceil \frac{\ln n}{\ln 2} \rceil !! \lfloor \log_2 n \rfloor + 1
        \lceil x \rceil == -\lfloor -x \rfloor !! \lfloor x \rfloor + 1 ;; x
        \binom{n}{2} == \frac{n(n-1)}{2} ;; \binom{n}{n-2} ;; \frac{n!}{2(n-2)!} !! \binom{n+1}{2} ;; \frac{n^2}{2}
        (-\frac12)^k == \frac{(-1)^k}{2^k} ;; (-2)^{-k} !! 2^{-k} ;; -2^{-k}
        x\sqrt{x} == \sqrt{x^3} ;; x^{3/2} !! x^2
        x == \sqrt[3]{x^3} !! \sqrt{x^2} ;; \min(x, 1000) ;; \arcsin(\sin x) ;; x + 10^{-300}
        xy == \frac{(x+y)^2-x^2-y^2}{2} !! |xy| ;; \sqrt{x^2y^2}
        a+b == \sqrt[3]{(a+b)^3} !! \sqrt{(a+b)^2}
        12.25 == \frac{49}{4} !! \sqrt{150}
        \ln|x| == \frac12\ln x^2 ;; \ln|x^2|/2 !! \ln x
        \sqrt2 + 1 == \frac{1}{\sqrt2-1} !! \sqrt2 + 1 + e^{-1000} ;; \sqrt{2 + 10^{-200}} + 1 ;; \sqrt2 + \cos(10^{-90})
        2^{1006}\sqrt{2^{2010}+2}-2^{2011} == \sqrt{2^{4022}+2^{2013}}-2^{2011} !! 2 ;; \sqrt{2^{4024}+2^{2014}}-2^{2012}
        2^{2^{100}} + 1 == 1 + 2^{2^{100}}
        n^2 == \frac{n \cdot n!}{(n-1)!} !! n^{10^9} ;; (1-n)!(n-1)! ;; (3n-2)\binom{2-n}{0}\binom{n-1}{0}
        \binom{n}{k} == \frac{n!}{k!(n-k)!} !! \binom{n-k}{0}\binom{k-n}{0}
        n^2 + n > 6 == 2n^2 + 2n > 12 !! (1-n)!(n-1)! < 0 ;; n^{10^9} < 0
        2i == \sqrt{-4} ;; (1+i)^2 !! -\sqrt{-4}
    """,
    "quantifiers and conditions": r"""
        f(x)=x+3 == f(x)=x+3 \text{ for all } x ;; f(x) = x+3, \forall x \in \mathbb{R} ;; f(x)=x+3 \quad (x \in \mathbb R) ;; f(x)=x+3 \text{ for every real number } x ;; f(t)=3+t ;; f(y)=y+3 \text{ for all } y \in ℝ
        f(x)=x+3 !! f(x)=x+3 \text{ for } x>0 ;; f(x)=x+3 \text{ for some } x ;; f(x)=x+3 \text{ for all } x \in \mathbb{Z} ;; f(x)=x+3 \text{ for odd } x ;; f(x)=x+3 \text{ for all positive } x ;; f(x)=x+3, x \ne 0 ;; f(x)=y+3 ;; f(y)=x+3 ;; g(y)=y+3 ;; y+3 ;; f(x)=x+4 \text{ for all } x
        x=k\pi == k\pi, k \in \mathbb{Z} ;; x = n\pi ;; x=m\pi \text{ where } m \text{ is an integer} ;; \pi k \text{ for any integer } k ;; \{k\pi \mid k \in \mathbb{Z}\}
        x=k\pi !! k\pi, k \in \mathbb{N} ;; k\pi \text{ for } k \in \mathbb{R} ;; k\pi \text{ for even } k ;; k\pi, k > 0 ;; k\pi \text{ where } k \text{ is odd} ;; 2n\pi ;; t\pi ;; k\pi \text{ for positive integers } k
        k\pi \text{ for odd } k == k\pi \text{ for odd } k. !! k\pi ;; k\pi \text{ for even } k
        x^2+C == x^2+c ;; x^2+C \text{, where } C \text{ is a constant} !! x^2 ;; x^2+y ;; x^2+C \text{ for integer } C
        f(x)=-1, f(x)=x+1 == f(x)=x+1 \text{ for all } x \text{ or } f(x)=-1 \text{ for all } x !! f(x)=x+1 \text{ for all } x
        5 == 5 \text{ primes} ;; 5 \text{ odd numbers} ;; 5 \text{ dollars for the cap} !! 5 \text{ for odd } n ;; 5 \text{ when n is even} ;; 5 \text{ (n even)} ;; 5 \text{ for large n} ;; 5 \text{ only on Sundays} ;; 5 \text{ for some } n ;; 5 \text{ onwards} ;; 5 \text{ in some cases}
        n !! n \text{ is even} ;; n \text{ odd} ;; n \text{ prime} ;; n \text{ is a square}
        n \text{ is even} == \text{n is even} ;; n \text{ even} !! n ;; n \text{ is odd}
        5 \text{ km north} == 5 \text{ km} !! 5 \text{ km south}
    """,
    "names": r"""
        A: 12, B: 18 == A: 12,\ B: 18 ;; A:12, B:18 ;; B=18, A=12 ;; 12, 18 !! A ;; A: 18, B: 12 ;; 18, 12 ;; 12
        7, 2 == (x, y) = (7, 2) ;; y=2, x=7 ;; (y, x) = (2, 7) ;; x_1=2, x_2=7 !! (x, y) = (2, 7) ;; x=2, y=7 ;; (7, 2) ;; (y, x) = (7, 2)
        (1,2), (3,4) == x=1, y=2 \text{ or } x=3, y=4 ;; (x,y)=(3,4), (1,2) !! x=1, y=4 \text{ or } x=3, y=2
        5 == \text{The area is } 5 ;; \text{Total: } 5 ;; \text{five} !! \text{The area is not } 5 ;; \text{not } x=5 ;; \text{The area is at most } 5
        \text{The maximum is } 5 == 5 !! \text{The minimum is } 5
        True == yes ;; \text{true} !! False ;; no ;; 1
        (1)(3) == (3)(1) ;; ①③ ;; 1, 3 ;; (1) \text{ and } (3) !! 3 ;; (3) ;; (1)(2)(3) ;; 1, 3, 3
        ②③ == (2)(3) ;; 2, 3 !! 6 ;; ①②③
        3 !! (1)(3) ;; ①③
    """,
    "words": r"""
        east == East ;; \text{east} ;; \textbf{EAST}. !! seat ;; \text{teas} ;; e \cdot a \cdot s \cdot t ;; east or west ;; not east
        \text{no} == No !! on
        no == \text{No} !! on
        myth == Myth !! thym
        ACB == \text{ACB} !! ABC
        \text{Route 66} == route 66 !! Outer 66 ;; 66
        \text{odd}, \text{even} == even, odd !! odd
    """,
    "bases": r"""
        52_8 == 52_{8} ;; 52₈ ;; (52)_8 ;; 52_{\text{eight}} ;; 52 \text{ (base 8)} !! 52_{11} ;; 52_9 ;; 53_8 ;; 52 ;; 42
        52 == 52_{10} !! 52_8 ;; 52_8+0
        1A_{16} == \text{1A}_{16} !! A1_{16} ;; 1A_{12}
    """,
    "times and ratios": r"""
        2:20 == 02:20 ;; 2:20 \text{ p.m.} ;; 2\!:\!20 !! 3:30 ;; 0.1 ;; 1:10 ;; 14:20
        4:30 \text{ p.m.} == 4:30 PM ;; 16:30 ;; 4:30 ;; 4:30pm ;; 4{:}30 !! 4:30 \text{ a.m.} ;; 2:15 pm
        1:2 == 2:4 ;; \frac12 ;; 1 : 2 !! 2:1
        1:2:3 == 2:4:6 !! 1:3:2 ;; \frac16
        A:B = 1:2 == 1:2 ;; A : B = 2 : 4 !! B = 1:2 ;; B:A = 1:2 ;; 2:1
    """,
    "collections": r"""
        (1,2) == \left( 1, \frac42 \right) ;; x=1, y=2 ;; y=2, x=1 ;; (x,y)=(1,2) !! \{1,2\} ;; (2,1) ;; [1,2] ;; 2, 1 ;; y=1, x=2 ;; (1,2,2)
        (3,2,1) == 3, 2, 1 ;; [3,2,1] ;; \langle 3,2,1 \rangle !! \{3,2,1\} ;; 1, 2, 3
        \{1,2\} == \{2,1\} ;; 2, 1 ;; x \in \{1, 2\} ;; {1, 2} !! (1,2) ;; [1,2] ;; \{1,2,3\} ;; 1
        -3, 8 == 8 and -3 ;; x=8 \text{ or } x=-3 ;; x = -3, 8 ;; x_1=8, x_2=-3 !! 8 ;; (-3,8) ;; -3, 8, 5 ;; 8, 8
        2, 2, 3 == 3, 2, 2 !! 2, 3 ;; 2, 3, 3
        x=1, y=2 == y=2, x=1 ;; (1,2) ;; 1, 2 !! x=2, y=1 ;; 2, 1
        1 \pm \sqrt{19} == 1-\sqrt{19}, 1+\sqrt{19} ;; x = 1 ± √19 !! 1+\sqrt{19}
        (1,2), (3,4) == (3,4), (1,2) ;; \{(1,2),(3,4)\} !! (2,1), (3,4) ;; 1, 2, 3, 4
        \begin{pmatrix} 0 \\ 1 \\ 2 \end{pmatrix} == (0,1,2) ;; [0,1,2] ;; (0,1,2)^T ;; 0, 1, 2 !! (0,2,1) ;; \{0,1,2\} ;; (0,1)
        \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} == [[1,2],[3,4]] !! (1,2,3,4) ;; [[1,3],[2,4]] ;; \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}^T
        (1,234) == (1, 234) !! 1234
        \begin{pmatrix} 1/2 \\ -1 \end{pmatrix} == \frac12\begin{pmatrix} 1 \\ -2 \end{pmatrix} ;; -\begin{pmatrix} -0.5 \\ 1 \end{pmatrix} !! 2\begin{pmatrix} 1/2 \\ -1 \end{pmatrix} ;; 0+\begin{pmatrix} 1/2 \\ -1 \end{pmatrix}
        (2, \pi) == r=2, \theta=\pi ;; α=2, β=π !! \theta=2, r=\pi ;; r=\pi, \theta=2
        \emptyset == \{\} ;; ∅ !! 0 ;; \{0\}
        \begin{pmatrix} 1/2 \\ -1 \end{pmatrix} == \begin{bmatrix} 0.5 \\ -1 \\ \end{bmatrix} !! \begin{pmatrix} -1 \\ 1/2 \end{pmatrix} ;; \begin{pmatrix} 1/2 & -1 \end{pmatrix}
    """,
    "intervals and equations": r"""
        (2,\infty) == x > 2 ;; 2 < x ;; x \in (2, +\infty) ;; (2, ∞) ;; \{x \mid x > 2\} !! x \ge 2 ;; x < 2 ;; [2,\infty) ;; 2
        (3,4] == 3 < x \leq 4 ;; 4 ≥ x > 3 ;; x > 3, x \le 4 ;; x > 3 \text{ and } x <= 4 !! 3 \le x < 4 ;; x > 3 \text{ or } x \le 4
        (-\infty,2) \cup (3,\infty) == x<2 \text{ or } x>3 ;; x<2, x>3 ;; (3,\infty) ∪ (-\infty,2) !! x<2 ;; x<2 \text{ and } x>3 ;; (2,3)
        a \le 0 \text{ or } a=4 == (-\infty,0] \cup \{4\} ;; \{4\} \cup (-\infty,0] ;; a=4 \text{ or } 0 \ge a !! (-\infty,0] ;; (-\infty,0) \cup \{4\} ;; (-\infty,0] \cup \{4,5\} ;; a \le 0 \text{ and } a=4 ;; (-\infty,4]
        m<2 \text{ and } m \ne 1 == (-\infty,1) \cup (1,2) !! (-\infty,2) ;; (-\infty,1) \cup (1,2]
        (-\infty,2) \cup (2,\infty) == x \neq 2 ;; \mathbb{R} \setminus \{2\} !! x = 2
        x \ge 2 == [2,\infty) ;; 2x \ge 4 ;; -x \le -2 !! y \ge 2 ;; -x \ge -2 ;; x > 2 ;; 2
        (1,6] == 1 < \mu \le 6 ;; 6 ≥ λ > 1 ;; \{\alpha \mid 1 < \alpha \le 6\} !! 1 \le \mu < 6 ;; 1 < \pi \le 6
        x=5 == 5 ;; 5 = x ;; x = \frac{10}{2} = 5 !! y=5 ;; x=-5
        5 == x=5 ;; a+b=5 ;; 2+3=5 ;; f(2) = 5 ;; \approx 5 ;; \text{Area} = 5 !! 3=5 ;; x=3=5 ;; 2x=5 ;; x>5 ;; x \ne 5 ;; 3 \approx 5
        y = 2x+3 == 2x+3 ;; 2x-y+3=0 ;; y-3=2x !! y=2x-3 ;; x=2y+3 ;; 0=0
        y = \pm 2x == 2x \pm y = 0 !! x \pm 2y = 0
        3^x \ge x^2 == 3<sup>x</sup>≥x<sup>2</sup> !! 3<sup>x</sup>≥x
        x+y=1 == 2x+2y=2 ;; y=1-x !! 1 ;; x-y=1
        \sqrt2 == \sqrt{2} \approx 1.41 ;; √2 ;; sqrt(2) ;; 2^{1/2} ;; \sqrt{3+2\sqrt2}-1 !! 1.41
    """,
    "symbols": r"""
        90^\circ == 90° ;; 90 ;; 90^{\circ} ;; 90 degrees ;; \angle A = 90° !! 90 \text{ radians} ;; 9°
        \frac{\pi}{2} == \frac\pi2 ;; π/2 ;; \tfrac12\pi ;; \sin^{-1} 1 !! \frac2\pi
        \frac12 == \sin 30^\circ ;; \frac 1 2 ;; \frac1{2} !! \sin 30
        -2 == −2 ;; \sqrt[3]{-8} ;; ∛(-8) ;; －２ ;; -\$2 ;; \log_2 \frac14 !! 2
        8 == 2³ ;; \mathbf{8} ;; \text{8} !! 2²
        \frac{1}{\sqrt2} == \frac1{\sqrt2} ;; \frac{√2}{2} !! \frac12
        2\Lambda + \lambda == λ + 2Λ !! 3λ
        2\theta == 2θ !! 2 ;; 2\Theta
    """,
    "units and nouns": r"""
        18 == €18 ;; US\$18 ;; 18 o'clock ;; \color{red}{18} ;; \text{Answer: } 18 ;; 18 € ;; £18.00 ;; 18 eggs ;; \text{18 eggs} ;; 18 cm ;; 18 dollars per day ;; 18\% ;; 18个 ;; 18\,\mathrm{m/s^2} ;; 18 square feet ;; 18^\circ\text{C}
        18 !! 18 million ;; 18 dozen eggs ;; 18 or more ;; 18 and a half ;; 18 squared ;; 18 thirds ;; 18 pi ;; 18 factorial ;; 18 eggs or 19 ;; 18 eggs 19 hens ;; 18k ;; 18\text{M} ;; 18\text{ bn} ;; 18万 ;; not 18 ;; 18 at most
        14 (marbles) == 14 ;; 14 marbles ;; 14 \text{ glass marbles} !! 15 ;; 14 boxes
        5 (m) == 5 ;; 5 meters !! 5 cm
        5 ($) == 5 ;; \$5 !! 6
        3 (red pigs) == 3 ;; 3 pigs !! 3 hens
        2 (m - n) == 2m-2n !! 2
        2am == 2ma !! 2
        5 (square feet) == 5 ;; 5 \text{ ft}^2 !! 5 \text{ ft}
        5\text{ m} == 5 meters ;; 5 m ;; 5m !! 5\text{ cm} ;; 5x
        \$18 == 18 dollars ;; 18 !! 18 cents ;; €18
        5000000 == 5 million ;; \$5\text{ million} !! 5 billion ;; 5
        12.5\% == 12.5 ;; 0.125 ;; \frac18 ;; 12.5 percent !! 1.25\% ;; 0.125\%
    """,
    "choices": r"""
        D == (D) ;; \text{(d)} ;; \textbf{(D)}\ 48 ;; \textbf{(D) }48 ;; D. 48 ;; D) 48 ;; D: 48 ;; \textbf{D}\ 48 ;; (D)\frac12 ;; (\text{D})~48 ;; D (48) ;; \text{(D) not enough is known} ;; \text{Option D} ;; 48 \text{ (D)} ;; \text{D. a circle} ;; \mathrm{(D)}\ -\frac12
        D !! C ;; (C) 48 ;; (D) or (C) ;; (D) (C) ;; (D) 48 (C) 36 ;; D, C ;; D. C ;; CD ;; \text{(D) or C} ;; 48
        r+1 == 1+r !! A (r+1)
        48 == \textbf{(D)}\ 48 ;; D. 48 eggs !! (D) 36 ;; D ;; (D) 48 or (C) 36
        \textbf{(D)}\ 48 == D ;; 48 !! C ;; (C) 48 ;; (D) 36
    """,
}
OPTIONS = "How many?\nA. 12\nB. 24\nC. 36\nD. 48"
AMC = r"How many? $\textbf{(A)}\ 12 \qquad \textbf{(B) }24 \qquad \textbf{(C)}\ 36 \qquad \textbf{(D)}\ 48$"
BY_QUESTION = [
    (OPTIONS, "D == 48 ;; d ;; (D) 48 ;; D. 48.0 !! (D) 36 ;; (C) 48 ;; 36"),
    (AMC, "48 == D ;; (D) 48 !! C ;; (C) 48"),
    (AMC, "B == 24 ;; (B) 24 !! (B) 48"),
    ("Write 42 in base 8.", "52_8 == 52 !! 42 ;; 52_9"),
    ("Find the ratio of cats to dogs.", r"1:10 == 2:20 ;; \frac1{10} !! 10:1"),
    ("What does it cost, in millions?", "5 == 5 million !! 5 billion"),
    ("How many quarters has she?", "5 == 5 quarters !! 5 thirds"),
    ("What percent is left?", r"0.5 == 0.5\% !! 5\%"),
    ("List them in increasing order.", "1, 2, 3 == 1,2,3 !! 3, 2, 1"),
    ("Find $2a+b$.", "7 == 2a+b = 7 !! 2a = 7"),
    (r"Give $(\rho, \theta, \phi)$.", r"(1,2,3) == \rho=1, \theta=2, \phi=3 !! \phi=1, \rho=2, \theta=3"),
    ("Find $(y, x)$.", "(1,2) == y=1, x=2 !! x=1, y=2"),
    (
        "A cap is 10% off. What does it cost, in dollars?",
        r"27 == \$27 ;; 27 dollars a day !! 27\text{ cents} ;; 27\% ;; €27 ;; 2700\%",
    ),
    ("A cap costs $9. How much does Al pay for three?", r"27 == \$27 !! 27 cents ;; 27\%"),
    (
        "A lap takes 2 minutes. How many total meters does he swim a week?",
        r"600 == 600\text{ m} ;; 600 meters per week !! 600\text{ km} ;; 600 feet",
    ),
    ("The rod is measured in feet. How many inches is it?", "24 == 24 inches !! 24 feet"),
    ("Find her speed in miles per hour.", "40 == 40 mph !! 40 km/h ;; 40 miles per minute"),
    ("How long did he run in week 2?", "3 == 3 hours"),
    ("Find the angle, in degrees.", r"45 == 45^\circ !! 45\% ;; 45 radians"),
    ("Find the angle.", r"45^\circ == 45 !! 45\%"),
    ("How much profit did she make?", r"900 == 900 \text{ profit} !! 900 \text{ loss}"),
    ("How many more has Al?", "4 == 4 more !! 4 fewer"),
    ("Of 50 hens, 20% are red. How many are red?", r"10 == 10 hens !! 10\%"),
    ("Of 50 hens, 10 are red. What percentage is that?", r"20 == 20\% ;; 20 percent"),
    ("What is the chance of rain?", r"0.3 == 30\% !! 0.3\%"),
    ("How many are left?", r"1 !! 1\%"),
    ("The terms 1, $x^2$, 9 are in increasing order. Find all $x$.", "2, -2 == -2, 2"),
    ("Find all $x$ such that 1, $x^2$, 9 are in increasing order.", "2, -2 == -2, 2"),
    ("If $a$ and $b$ are 1 and 4, respectively, find all $x$ with $ax^2=b$.", "2, -2 == -2, 2"),
    ("What are the roots, from least to greatest?", "-2, 2 == x=-2, x=2 !! 2, -2"),
    (
        "Find the quotient and the remainder of 23 by 7.",
        r"3, 2 == 3 and 2 ;; \text{remainder: } 2, \text{quotient: } 3 !! 2, 3 ;; \{3, 2\} ;; \text{quotient: } 2, \text{remainder: } 3",
    ),
    ("How old are Al, Bo and Cy, respectively?", "3, 2, 5 == (3, 2, 5) !! 2, 3, 5"),
    ("How many hens are there? How many cows?", "3, 2 !! 2, 3"),
    ("Determine $b$ and $a$.", "3, 2 == a=2, b=3 !! a=3, b=2 ;; 2, 3"),
    ("Solve the system $x+y=9$, $x-y=5$.", "7, 2 == (7, 2) !! (2, 7) ;; 2, 7"),
    (
        "Return the answer as a list.",
        r"[2, 5] == (2, 5) ;; 2, 5 ;; [2.0, 5] !! 2 ;; [5, 2] ;; 5, 2 ;; \{2, 5\}",
    ),
    ("Find the range of the solutions of the system.", r"[2, 5] == 2 \le x \le 5 !! (2, 5) ;; 2, 5"),
    (
        "Find the angle $C$.",
        r"\frac{\pi}{4} == 45^\circ ;; C = 45° ;; 45 degrees !! 45 ;; 30^\circ ;; 45^\circ\text{C}",
    ),
    ("Find the angle $C$.", r"45^\circ == \frac{\pi}{4} ;; \frac{\pi}{4} \text{ rad} !! \frac{\pi}{3}"),
    ("Give the angle of 45 degrees in radians.", r"\frac{\pi}{4} !! 45^\circ"),
    (r"Convert the angle $\frac{\pi}{4}$ to degrees.", r"45^\circ !! \frac{\pi}{4}"),
    ("A sector has a right angle. Find its area.", r"\frac{\pi}{4} !! 45^\circ"),
    (
        "It falls for 2 s. How many meters does it fall?",
        r"20 m == 20 ;; 20\text{ m} ;; 20 meters ;; 20m !! 20 cm ;; 20 s",
    ),
    ("It falls for 2 s. How many meters does it fall?", "20 == 20 m !! 20 s ;; 20 t"),
    ("How many meters does she run in $m$ minutes?", "20 m == 20m !! 20"),
    ("Work out the value.", "20 m !! 20"),
    (
        OPTIONS,
        "ABD == A, B, D ;; D, B and A ;; (A)(B)(D) ;; \\text{A B D} ;; BAD !! AB ;; A, B, C, D ;; A ;; A, B or D",
    ),
    (OPTIONS, "B == B, ;; B - 24 ;; B — 24 ;; B, 24 !! B, C ;; B - 36 ;; B - C ;; AB"),
    ("Rank them.\nA. 1\nB. 2\nC. 3", "ABC == A, B, C !! CBA"),
    ("Which hold? (1) 8 is odd. (2) 5 is prime. (3) 6 is even.", "2, 3 == (2)(3) !! (1)(2)(3) ;; 6"),
    (
        r"Find all $f: \mathbb{Z} \to \mathbb{Z}$ with $f(f(x))=x+6$.",
        r"x+3 == f(n)=n+3 \text{ for all integers } n !! f(n)=n+3 \text{ for all } n \ge 2",
    ),
    (
        r"Find $a_n$ for $n \geq 2$.",
        r"n^2 == a_n=n^2 \text{ for all } n \ge 2 !! a_n=n^2 \text{ for all } n \ge 3",
    ),
    ("Arrange $0.3$, $0.25$, $0.4$ in descending order.", "0.4, 0.3, 0.25 !! 0.25, 0.3, 0.4"),
    ("Find $a$, $b$, $c$ such that $(x+1)(2x+3)=ax^2+bx+c$.", "2, 5, 3 == c=3, a=2, b=5 !! 3, 5, 2"),
    ("How many hens and how many cows are there?", "6, 4 !! 4, 6"),
    ("Its coefficient is ____, and its degree is ____.", "-5, 3 !! 3, -5"),
    (
        "Find the maximum and minimum of $y$.",
        r"4, -2 == -2, 4 ;; \text{min} = -2, \text{max} = 4 !! \text{max} = -2, \text{min} = 4",
    ),
    ("What are the slope and the intercept?", "3, -2 !! m=-2, b=3"),
    ("For which $t$ is the length of the vector at most 2?", "[1,5] !! (1,5) ;; 1, 5"),
    (
        "Solve the system.",
        r"2, 3 == \begin{cases} x=2 \\ y=3 \end{cases} ;; \left\{\begin{array}{l} y=3 \\ x=2 \end{array}\right. !! \begin{cases} x=3 \\ y=2 \end{cases}",
    ),
    ("How many students are there?", r"18 == 18 students !! \$18 ;; 18^\circ"),
    ("What percent of 50 is 9?", r"18\% == 18 !! \$18"),
    ("Find the force in newtons.", r"12 N == 12 !! 12\text{ kN} ;; 12\text{ A}"),
    ("Find the angle.", r"\frac{\pi}{3} !! \frac{\pi}{3}^\circ"),
    (
        "Find the general term of the sequence.",
        r"a_n=2^n == a_n=2^n \ (n \in N^*) ;; 2^n \text{ for } n \ge 1 !! 2^n \text{ for } n \ge 2",
    ),
    (
        "Find the domain.",
        r"[-1,2) \cup (2,\infty) == [-1,\infty) \setminus \{2\} !! (-1,\infty) \setminus \{2\}",
    ),
    ("Find the vector.", r"(1,2) == \begin{pmatrix} 1 \\ 2 \end{pmatrix}"),
    ("Solve $1<x+1<4$.", r"(0,3) !! \begin{pmatrix} 0 \\ 3 \end{pmatrix}"),
    ("Give the respective values of p and q.", "5, 4 == (5, 4) !! 4, 5"),
    ("The maximum and minimum are ___ and ___.", "3, -1 !! -1, 3"),
    (
        "Sum the first n odd numbers.",
        r"n^2 == n^2 \text{ for every positive integer } n !! n^2 \text{ for even } n",
    ),
    (OPTIONS, "C == C, because it is 6 squared !! C, because it is not D ;; D, because 36 is too few"),
    ("Find all such pairs.", r"(3x, 5x+1) == (3t, 5t+1) \text{ for some integer } t !! (3t, 5t+1)"),
    (r"Evaluate $\int_1^2 \frac{dx}{x}$.", r"\log 2 == \ln 2 !! \log_{10} 2"),
    (r"Solve $10^x=2$.", r"\log 2 == \log_{10} 2 !! \ln 2"),
]
COPIES = [
    (
        "Factor $pq+3q+4p+12$.",
        r"(p+3)(q+4) == (4+q)(p+3) ;; pq+3q+4p+12 = (p+3)(q+4) !! pq+3q+4p+12 ;; 12+4p+3q+qp ;; \left(pq+3q+4p+12\right) ;; pq+3q+4p+6+6",
    ),
    (
        r"Simplify $\sqrt{75}$.",
        r"5\sqrt3 == \sqrt{3} \cdot 5 ;; \sqrt{75} = 5\sqrt{3} ;; 5√3 \approx 8.66 !! \sqrt{75} ;; √75 ;; \sqrt{75}+0 ;; 1\cdot\sqrt{75} ;; 75^{1/2} ;; x = \sqrt{75} ;; \sqrt{75} = \sqrt{75} ;; \sqrt{75}\text{ units} ;; \{\sqrt{75}\} ;; \sqrt{75} \approx 8.66 ;; \text{(A) } \sqrt{75}",
    ),
    (r"Write $\frac{7}{25}$ as a decimal.", r"0.28 == .280 !! \dfrac{7}{25} ;; 7/25 ;; \frac{14}{50}"),
    (r"Write $0.\overline{45}$ as a fraction.", r"\frac{5}{11} == 5/11 !! 0.\overline{45}"),
    (r"Reduce \(\frac{28}{6}\).", r"\frac{14}{3} == 14/3 ;; 4\frac23 !! 28/6"),
    (
        r"Compute \[\arccos\left(\frac12\right).\]",
        r"\frac{\pi}{3} == \frac13\pi ;; π/3 !! \arccos(\frac12) ;; \cos^{-1}(1/2) ;; \arccos 0.5",
    ),
    ("Expand \\begin{align*}\n(y+1)^2\n\\end{align*}", "y^2+2y+1 == 1+2y+y^2 !! (y+1)^2 ;; (1+y)^2+0"),
    ("What is 13 * 7?", r"91 == 91.0 ;; 13 \times 7 = 91 !! 13*7 ;; 7 \times 13"),
    ("Give the prime factorization of 200.", r"2^3 \cdot 5^2 == 5^2 \times 2^3 !! 200"),
    ("Solve $3t+1=13$.", "t=4 == 4 ;; 4=t !! 3t+1=13 ;; 13=1+3t"),
    ("Solve $3t > 12$.", r"t>4 == 4<t ;; (4,\infty) !! 3t>12"),
    ("Let $g(t)=t(t+5)$. Expand $g(t)$.", "t^2+5t == g(t)=5t+t^2 !! t(t+5) ;; g(t)=t(t+5)"),
    ("Simplify $\\sqrt{12}$.\nA. $2\\sqrt3$\nB. $3\\sqrt2$", r"A == 2\sqrt{3} ;; (A) 2\sqrt3 !! \sqrt{12}"),
    ("Solve for $t$: $3t+1=4t-3$.", "4 == t=4 !! 3t+1=4t-3"),
    ("The solution of the equation $2t-3=3$ is", "t=3 == 3 !! 2t-3=3"),
    ("Simplify this expression in $x$: $19x+1-4x$", "15x+1 !! 19x+1-4x"),
    ("Combine like terms: $-7x-2x$", "-9x !! -2x-7x"),
    ("Expand $(y+1)^2/2$.", r"\frac{y^2}{2}+y+\frac12 == \frac{y^2+2y+1}{2} !! \frac{(y+1)(y+1)}{2}"),
    (r"Compute $\cos 15^\circ$.", r"\frac{\sqrt6+\sqrt2}{4} !! \sin 75^\circ"),
    ("Expand $(x+3)(x-5)$.", "x^2-2x-15 !! x(x-5)+3(x-5)"),
    ("Factor $x^4-16$.", "(x-2)(x+2)(x^2+4) == (x^2+4)(2+x)(x-2) !! (x^2-4)(x^2+4)"),
    ("Factor $2x^2+4x+2$.", "2(x+1)^2 == 2(x+1)(x+1) !! 2(x^2+2x+1)"),
    ("Compute cos 15 degrees.", r"\frac{\sqrt6+\sqrt2}{4} !! \cos 15^\circ"),
    (r"Decompose $\frac{2}{t^2-1}$.", r"\frac{1}{t-1}-\frac{1}{t+1} !! \frac{2}{t^2-1}"),
    (r"Consider $\sqrt{75}$. Simplify it.", r"5\sqrt3 !! \sqrt{75}"),
    (r"Write in simplest form: $\frac{x^2-1}{x-1}$", r"x+1 == 1+x !! \frac{x^2-1}{x-1} ;; \frac{1-x^2}{1-x}"),
    (
        r"Find the exact value of $\sin 75^\circ$.",
        r"\frac{\sqrt6+\sqrt2}{4} == \frac{\sqrt6}{4}+\frac{\sqrt2}{4} !! \sin 75^\circ ;; \sin(45^\circ+30^\circ)",
    ),
    (
        r"Rationalize the denominator of $\frac{3}{\sqrt5+1}$.",
        r"\frac{3\sqrt5-3}{4} == \frac{3(\sqrt5-1)}{4} ;; \frac34(\sqrt5-1) !! \frac{3}{1+\sqrt5} ;; \frac{6}{2\sqrt5+2}",
    ),
    (r"Simplify $\sqrt{12}+\sqrt8$.", r"2(\sqrt3+\sqrt2) == 2\sqrt3+2\sqrt2 !! \sqrt8+\sqrt{12}"),
    (r"Compute $2^{10} \cdot 2^5$.", r"32768 == 2^{15} !! 2^5 \cdot 2^{10}"),
    (r"$\sqrt{18} = $ ____", r"3\sqrt2 !! \sqrt{18}"),
    # These answers only happen to stand in the question.
    ("Ann has $3$ of the 6 pens. How many has Bo?", r"3 == 3.0 ;; 3 pens ;; x=3 ;; \frac62"),
    (r"Which is larger, $\sqrt{8}$ or $\frac52$?", r"2\sqrt2 == \sqrt8 !! \frac52"),
    (r"A coin shows heads with probability $\frac12$. And tails?", r"0.5 == \frac12"),
    (
        r"If $\sin t = \frac{\sqrt2}{2}$, find $\cos t$. Simplify your answer.",
        r"\frac{1}{\sqrt2} == \frac{\sqrt2}{2}",
    ),
    (r"Find the inverse of $f(x) = \frac{x+1}{x-1}$.", r"1+\frac{2}{x-1} == \frac{x+1}{x-1}"),
    (r"Write the length of the other side of a square of side $\sqrt8$.", r"2\sqrt2 == \sqrt8"),
    (r"Evaluate the derivative of $e^x(1+0x)$.", r"e^x == e^x \cdot 1"),
    ("Is $x+1$ or $x-1$ a factor of $x^2+x$?", "x+1 == 1+x !! x-1"),
    ("Find the last digit of $7^{2}$ and halve it.", r"4.5 == \frac92 ;; \frac{18}{4}"),
]
BY_QUESTION += COPIES


def misjudged(line, question=""):
    rest, _, wrong = line.partition(" !! ")
    gold, _, right = rest.strip().partition(" == ")
    cases = [
        (answer, answers is right) for answers in (right, wrong) for answer in answers.split(" ;; ") if answer
    ]
    assert cases
    options = options_of(question)
    return [
        f"{answer} for {gold} should be {want}"
        for answer, want in cases
        if verdict(gold, answer, 5, question, options) is not want
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_answers_are_read_as_what_they_are(kind):
    assert [case for line in KINDS[kind].strip().splitlines() for case in misjudged(line)] == []


@pytest.mark.parametrize(("question", "line"), BY_QUESTION, ids=range(len(BY_QUESTION)))
def test_the_question_settles_what_the_notation_leaves_open(question, line):
    assert misjudged(line, question) == []


def test_mangled_answers_get_a_verdict():
    lines = [line for text in KINDS.values() for line in text.strip().splitlines()]
    groups = [re.split(" == | !! | ;; ", line.strip()) for line in lines]
    tokens = re.findall(r"\\[a-zA-Z]+|.", "".join(lines))
    draw = random.Random(0)

    def mangled(group):
        text = draw.choice(group)
        at = draw.randrange(len(text))
        return text[:at] + draw.choice(tokens) + text[at + draw.randrange(2) :]

    verdicts = [verdict(draw.choice(group), mangled(group), 5, "", {}) for group in groups * 10]
    assert {True, False} <= set(verdicts)
