"""The tasks that have a name: where each lies on the hub, and which of the prompts it takes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from minilm.scores import prompts
from minilm.scores.prompts import Question, Row
from minilm.scores.quiz import Columns, quiz


class Subset(NamedTuple):
    repository: str
    configuration: str | None
    split: str
    prompt: Callable[[Row], Question]


_ARC = quiz(Columns(question="question", passage=None, choices=["choices"], answer="answerkey"))
_BLIMP = """
adjunct_island anaphor_gender_agreement anaphor_number_agreement animate_subject_passive animate_subject_trans
causative complex_NP_island coordinate_structure_constraint_complex_left_branch
coordinate_structure_constraint_object_extraction determiner_noun_agreement_1 determiner_noun_agreement_2
determiner_noun_agreement_irregular_1 determiner_noun_agreement_irregular_2 determiner_noun_agreement_with_adj_2
determiner_noun_agreement_with_adj_irregular_1 determiner_noun_agreement_with_adj_irregular_2
determiner_noun_agreement_with_adjective_1 distractor_agreement_relational_noun distractor_agreement_relative_clause
drop_argument ellipsis_n_bar_1 ellipsis_n_bar_2 existential_there_object_raising existential_there_quantifiers_1
existential_there_quantifiers_2 existential_there_subject_raising expletive_it_object_raising inchoative intransitive
irregular_past_participle_adjectives irregular_past_participle_verbs irregular_plural_subject_verb_agreement_1
irregular_plural_subject_verb_agreement_2 left_branch_island_echo_question left_branch_island_simple_question
matrix_question_npi_licensor_present npi_present_1 npi_present_2 only_npi_licensor_present only_npi_scope passive_1
passive_2 principle_A_c_command principle_A_case_1 principle_A_case_2 principle_A_domain_1 principle_A_domain_2
principle_A_domain_3 principle_A_reconstruction regular_plural_subject_verb_agreement_1
regular_plural_subject_verb_agreement_2 sentential_negation_npi_licensor_present sentential_negation_npi_scope
sentential_subject_island superlative_quantifiers_1 superlative_quantifiers_2 tough_vs_raising_1 tough_vs_raising_2
transitive wh_island wh_questions_object_gap wh_questions_subject_gap wh_questions_subject_gap_long_distance
wh_vs_that_no_gap wh_vs_that_no_gap_long_distance wh_vs_that_with_gap wh_vs_that_with_gap_long_distance
"""
# Each subject, with the name that its prompt calls it by.
_CEVAL = """
accountant=注册会计师 advanced_mathematics=高等数学 art_studies=艺术学 basic_medicine=基础医学
business_administration=工商管理 chinese_language_and_literature=中国语言文学 civil_servant=公务员
clinical_medicine=临床医学 college_chemistry=大学化学 college_economics=大学经济学 college_physics=大学物理
college_programming=大学编程 computer_architecture=计算机组成 computer_network=计算机网络
discrete_mathematics=离散数学 education_science=教育学 electrical_engineer=注册电气工程师
environmental_impact_assessment_engineer=环境影响评价工程师 fire_engineer=注册消防工程师
high_school_biology=高中生物 high_school_chemistry=高中化学 high_school_chinese=高中语文
high_school_geography=高中地理 high_school_history=高中历史 high_school_mathematics=高中数学
high_school_physics=高中物理 high_school_politics=高中政治 ideological_and_moral_cultivation=思想道德修养与法律基础
law=法学 legal_professional=法律职业资格 logic=逻辑学 mao_zedong_thought=毛泽东思想和中国特色社会主义理论体系概论
marxism=马克思主义基本原理 metrology_engineer=注册计量师 middle_school_biology=初中生物
middle_school_chemistry=初中化学 middle_school_geography=初中地理 middle_school_history=初中历史
middle_school_mathematics=初中数学 middle_school_physics=初中物理 middle_school_politics=初中政治
modern_chinese_history=近代史纲要 operating_system=操作系统 physician=医师资格 plant_protection=植物保护
probability_and_statistics=概率统计 professional_tour_guide=导游资格 sports_science=体育学
tax_accountant=税务师 teacher_qualification=教师资格 urban_and_rural_planner=注册城乡规划师
veterinary_medicine=兽医学
"""

BENCHMARKS = {
    "arc_easy": [Subset("allenai/ai2_arc", "ARC-Easy", "test", _ARC)],
    "arc_challenge": [Subset("allenai/ai2_arc", "ARC-Challenge", "test", _ARC)],
    "piqa": [Subset("baber/piqa", None, "validation", prompts.piqa)],
    "sciq": [Subset("allenai/sciq", None, "test", prompts.sciq)],
    "hellaswag": [Subset("Rowan/hellaswag", None, "validation", prompts.hellaswag)],
    "winogrande": [Subset("allenai/winogrande", "winogrande_xl", "validation", prompts.winogrande)],
    "lambada": [Subset("EleutherAI/lambada_openai", "default", "test", prompts.last_word)],
    "blimp": [Subset("nyu-mll/blimp", name, "train", prompts.sentence_pair) for name in _BLIMP.split()],
    "ceval": [
        Subset("ceval/ceval-exam", name, "val", partial(prompts.ceval, subject=chinese))
        for name, chinese in (each.split("=") for each in _CEVAL.split())
    ],
}
